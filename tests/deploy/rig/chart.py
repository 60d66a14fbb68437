"""Renders the Helm chart."""

import json

import yaml

from tests.deploy.rig.programs import CHART, attempt

IMAGE = {"image": {"repository": "localhost/accelscope"}}


def try_render(values, release="accelscope", namespace="default", chart=CHART):
    flags = f"--namespace={namespace}", "--values=-", "--kube-version=1.34.0"
    text = values if isinstance(values, str) else json.dumps(IMAGE | values)
    return attempt("helm", "template", release, chart, *flags, input=text)


def render(values, **options):
    done = try_render(values, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def objects(kind, values, **options):
    documents = yaml.safe_load_all(render(values, **options))
    return [each for each in documents if each and each["kind"] == kind]
