"""Settings. Flags, Serve configs and keyword arguments all fill these two types."""

from gaudi_serve.config.cluster import ClusterSettings
from gaudi_serve.config.frontend import ApiSettings, TextSettings
from gaudi_serve.config.model import ModelSettings
from gaudi_serve.config.scheduling import BucketSettings, QueueSettings
from gaudi_serve.config.worker import WorkerSettings


class EngineSettings(TextSettings, BucketSettings, WorkerSettings, ModelSettings):
    """All that `Pipeline` takes."""


class ServerSettings(ClusterSettings, QueueSettings, ApiSettings, EngineSettings):
    """All that a cluster takes."""

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model
