"""The committed dashboards: against their source, Grafana's schemas, and the catalogue."""

import itertools
import json
import os
import re

import jsonschema
import pytest
import yaml

from grafana.source.__main__ import generated
from tests.deploy.querying import BOARDS, panels_of, queries_of
from tests.support.processes import ROOT
from trainvitals.protocol.catalogue.metrics import METRICS, labels_of

SCHEMAS = ROOT.parent / os.environ.get("TEST_GRAFANA_SCHEMAS", "shared/data/grafana-schemas")
EXPORTED = {f"trainvitals_{name}{'_total' * (it.kind == 'counter')}": it for name, it in METRICS.items()}
each_board = pytest.mark.parametrize("board", BOARDS.values(), ids=list(BOARDS))
needs_schemas = pytest.mark.skipif(not SCHEMAS.is_dir(), reason="Grafana's schemas are not here")


def definitions(schema):
    found = json.loads((SCHEMAS / f"{schema}.jsonschema.json").read_text())["definitions"]
    if schema == "dashboard":
        # These take any value, which the schema renders as an object. The SDK's own builders put text there.
        found["MatcherConfig"]["properties"]["options"] = found["DynamicConfigValue"]["properties"][
            "value"
        ] = {}
    return found


def check(value, schema, name):
    validator = jsonschema.Draft7Validator(
        {"$ref": f"#/definitions/{name}", "definitions": definitions(schema)}
    )
    assert [
        f"{schema} {error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)
    ] == []


def selectors(expression):
    """Each of our metrics in it, with its matchers."""
    return re.findall(r"(trainvitals_\w+)(?:\{(.*?)\})?", expression.replace("${run:raw}", "RUN"))


def test_committed_files_are_what_the_source_gives():
    files = generated()
    assert [path for path, text in files.items() if path.read_text() != text] == [], "run `make dashboards`"
    assert set(ROOT.glob("grafana/dashboards/*")) < set(files)


@needs_schemas
@each_board
def test_schemas(board):
    # One by one, since a row would pass for a panel too.
    check(board | {"panels": []}, "dashboard", "Dashboard")
    check(board["annotations"]["list"][-1]["target"], "dashboard", "AnnotationTarget")
    for panel in board["panels"]:
        check(panel, "dashboard", "RowPanel" if panel["type"] == "row" else "Panel")
    for panel in panels_of(board):
        check(panel["options"], panel["type"], "Options")
        if custom := panel["fieldConfig"]["defaults"].get("custom"):
            check(custom, panel["type"], "FieldConfig")
        for target in panel["targets"]:
            check(target, "prometheus", "Dataquery")


@needs_schemas
@each_board
def test_units_are_ones_that_grafana_knows(board):
    known = {unit["const"] for unit in definitions("units").values()}
    for panel in panels_of(board):
        overridden = [it for override in panel["fieldConfig"]["overrides"] for it in override["properties"]]
        assert {it["value"] for it in overridden if it["id"] == "unit"} <= known
        assert panel["fieldConfig"]["defaults"]["unit"] in known


@each_board
def test_panels_have_ids_and_words_and_tile_the_grid(board):
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
    boxes = [panel["gridPos"] for panel in board["panels"]]
    cells = [
        cell
        for it in boxes
        for cell in itertools.product(range(it["y"], it["y"] + it["h"]), range(it["x"], it["x"] + it["w"]))
    ]
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))
    for panel in panels_of(board):
        assert "" not in (panel["title"], panel["description"])
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"]) > 0
        assert {it["datasource"]["uid"] for it in (panel, *panel["targets"])} == {"${datasource}"}


@each_board
def test_queries_select_the_whole_job_by_labels_that_exist(board):
    has_run = "run" in [variable["name"] for variable in board["templating"]["list"]]
    for query in queries_of(board):
        for name, matchers in selectors(query["expr"]):
            labels = labels_of(EXPORTED[name])
            assert set(re.findall(r'(\w+)[=!]=?~?["`]', matchers)) <= set(labels)
            assert ('scope="job"' in matchers) == ("scope" in labels)
            assert ("run=`RUN`" in matchers) == has_run


def test_rules_name_metrics_that_exist_and_lead_to_a_runbook():
    groups = yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        assert {name for name, _ in selectors(rule["expr"])} <= set(EXPORTED)
        page, anchor = rule["annotations"]["runbook_url"].replace("{{ $labels.kind }}", "hang").split("#")
        headings = re.findall(r"^#+ (.*)", (ROOT / page).read_text(), re.MULTILINE)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_links_lead_to_dashboards():
    linked = set(re.findall(r"/d/trainvitals-(\w+)", json.dumps(BOARDS)))
    assert set() < linked <= set(BOARDS)
    assert {tag for it in BOARDS.values() for tag in (*it["tags"], *it["links"][0]["tags"])} == {
        "trainvitals"
    }
