"""Pictures of graphs. They belong to `ir` because a notebook asks the GraphModule itself for one."""
