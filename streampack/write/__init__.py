"""From users' files to a published dataset: inputs, jobs and staging."""
