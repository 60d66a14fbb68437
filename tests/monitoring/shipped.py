"""The Prometheus files under deploy/."""

import yaml

from tests.support.needs import ROOT

FOLDER = ROOT / "deploy" / "prometheus"


def load(name):
    return yaml.safe_load((FOLDER / name).read_text())


def rules(name):
    return [rule for group in load(name)["groups"] for rule in group["rules"]]


def alerts():
    return {rule["alert"]: rule for rule in rules("alerts.yml")}
