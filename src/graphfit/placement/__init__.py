"""From a graph to stages: annotate, cut, cost the alternatives, solve and merge."""
