"""`snap-model export --standalone`: a graph for programs other than the agent."""
