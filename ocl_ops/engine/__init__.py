"""Ray plumbing: starting or joining a cluster, stages, errors and the report."""
