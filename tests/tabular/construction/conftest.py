from support.model_inputs import working_directory  # noqa: F401
