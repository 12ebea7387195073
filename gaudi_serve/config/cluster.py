"""Settings of the Ray Serve application."""

from gaudi_serve.config.base import SettingsGroup


class ClusterSettings(SettingsGroup):
    pass
