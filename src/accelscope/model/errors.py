"""The errors that reach a user. Each message is one line that names the cause."""


class ConfigError(ValueError):
    """A setting, or a file that a setting names, has to be corrected."""


class LogError(ConfigError):
    """An nvidia-smi log cannot be read as it is."""


class ListenError(OSError):
    """An address cannot be bound: free it or choose another."""
