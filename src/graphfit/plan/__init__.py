"""The plan format, and the session that runs it. With `engines`, all that a deployment imports."""
