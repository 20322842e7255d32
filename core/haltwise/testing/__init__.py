"""The conformance check for plugins, and the template of a new one."""
