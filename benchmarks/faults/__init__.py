"""What graphfit does with damaged files, kills and a full disk."""
