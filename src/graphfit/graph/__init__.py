"""The graph as every format shares it: dimensions, facts about values, origins and the dialect contract."""
