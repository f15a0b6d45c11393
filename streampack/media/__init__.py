"""Pictures, each kind of media with its families of models."""
