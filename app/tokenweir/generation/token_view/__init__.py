"""A prompt and an output token by token, with what each token became: the picture of the inspector and of `parse`."""
