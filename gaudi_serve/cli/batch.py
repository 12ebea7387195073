"""`gaudi-serve batch`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from gaudi_serve.cli.flags import setting_flags
from gaudi_serve.config import EngineSettings
from gaudi_serve.config.frontend import NameSettings
from gaudi_serve.errors import StartupError


class BatchSettings(NameSettings, EngineSettings):
    pass


@setting_flags(BatchSettings)
def batch(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, or a folder.")],
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="Requests, in OpenAI's batch JSONL.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="Where answers are appended.")
    ],
    **flags: Any,
) -> None:
    """Answer a file of requests. Run it again to resume after an interruption."""
    from gaudi_serve.cluster.api.batch import Output, read_requests, run_batch
    from gaudi_serve.cluster.api.reply import Service
    from gaudi_serve.local_engine import open_local

    settings = BatchSettings.parse({"model": model, **flags})
    try:
        requests = read_requests(input_file)
        with output_file.open("a+b") as file:
            frontend, engine = open_local(settings)
            with closing(engine):
                service = Service(frontend, settings.served_model_name or model)
                made_by = repr((engine.spec.fingerprint, service.names, frontend.template.sources))
                output = Output(file, requests, made_by)
                run_batch(service, engine, requests, output)
    except OSError as error:
        raise StartupError(f"{error.filename or output_file}: {error.strerror or error}") from None
    num_answered = len(requests) - output.num_failed
    print(f"{output_file}: {num_answered} answered, {output.num_failed} failed", file=sys.stderr)
