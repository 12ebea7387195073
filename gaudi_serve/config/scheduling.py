"""Settings of the queue and of the buckets."""

from gaudi_serve.config.base import SettingsGroup


class BucketSettings(SettingsGroup):
    pass


class QueueSettings(SettingsGroup):
    pass
