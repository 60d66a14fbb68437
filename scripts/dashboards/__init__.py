"""The Grafana dashboards. `python -m scripts.dashboards` writes them under deploy/grafana."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from scripts.dashboards import applications, fleet, node, workloads

FOLDER = Path(__file__).resolve().parents[2] / "deploy" / "grafana" / "dashboards"


def files() -> dict[Path, str]:
    modules = {"fleet": fleet, "node": node, "applications": applications, "workloads": workloads}
    return {
        FOLDER / f"{name}.json": json.dumps(each.build(), cls=JSONEncoder, indent=1) + "\n"
        for name, each in modules.items()
    }
