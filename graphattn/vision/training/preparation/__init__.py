"""From settings and data to a task and the model to start from."""
