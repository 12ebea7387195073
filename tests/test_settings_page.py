"""docs/settings.md holds the tables that the settings' own descriptions give.

After a change, `python -m tests.test_settings_page` rewrites them.
"""

import re
from pathlib import Path

from gaudi_serve import config
from gaudi_serve.config import ServerSettings

PAGE = Path(__file__).parents[1] / "docs/settings.md"
SECTIONS = {
    "Model": [config.ModelSettings, config.TextSettings],
    "Worker": [config.WorkerSettings, config.BucketSettings],
    "HTTP and queue": [config.ApiSettings, config.QueueSettings],
    "Cluster": [config.ClusterSettings],
}


def tables():
    lines = []
    for title, groups in SECTIONS.items():
        lines += ["", f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for name, field in (item for group in groups for item in group.model_fields.items()):
            default = "" if field.is_required() or not field.default else f"`{field.default}`"
            lines.append(f"| `{name}` | {default} | {' '.join(field.description.split())} |")
    return "\n".join(lines) + "\n"


def expected_page():
    return PAGE.read_text().partition("\n## ")[0] + tables()


def test_the_page_is_current_and_has_every_setting():
    assert PAGE.read_text() == expected_page()
    assert set(re.findall(r"^\| `(\w+)`", tables(), re.M)) == set(ServerSettings.model_fields)


if __name__ == "__main__":
    PAGE.write_text(expected_page())
