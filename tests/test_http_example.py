"""The manual's production model, against a server on loopback."""

import json
import threading
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import polars as pl
import pytest

import market
from tests.support import ROOT, make_rng

MANUAL = ROOT / "docs" / "guides" / "plugins.md"
RANKING = ["discontinued", *(f"sku-{number}" for number in range(29, -1, -1))]


class ModelHandler(BaseHTTPRequestHandler):
    """Recommends the highest SKUs that a customer has not bought."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answers = [
            [sku for sku in RANKING if sku not in visitor["bought"]]
            for visitor in request["visitors"]
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([answer[: request["count"]] for answer in answers]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def remote_spec(monkeypatch, tmp_path):
    example = tmp_path / "remote.py"
    example.write_text(MANUAL.read_text().split("# file: remote.py\n")[1].split("```")[0])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), ModelHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"{example}:Remote,url=http://127.0.0.1:{server.server_port}/recommend"
        server.shutdown()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    draw_integer = make_rng().integers
    path = tmp_path_factory.mktemp("shop") / "shop.toml"
    rows = [
        (
            f"c{draw_integer(25)}",
            f"sku-{draw_integer(30)}",
            datetime(2024, 1, 1) + timedelta(row // 20),
        )
        for row in range(200)
    ]
    orders = pl.DataFrame(rows, ["customer", "sku", "date"], orient="row")
    market.fit(market.import_history(orders), path)
    return path


def test_slates_follow_the_server_by_item_label(remote_spec, shop):
    log = market.run(shop, remote_spec, values={"steps": 2, "site.slate": 3})
    labels = log.items["label"]
    visits = log.impressions.group_by("step", "consumer").agg("item")
    assert len(visits) > 5
    for step, consumer, items in visits.rows():
        owned = log.purchases.filter(pl.col("step") < step, consumer=consumer)["item"]
        expected = [sku for sku in RANKING[1:] if sku not in labels.gather(owned)]
        assert labels.gather(items).to_list() == expected[:3]


@pytest.mark.slow
def test_strategy_passes_checks_on_its_catalog(remote_spec, shop, cli):
    assert (
        "15 passed, 0 failed" in cli("check", remote_spec, "--scenario", shop, "--examples", 8).out
    )


def test_catalog_specific_strategy_needs_a_scenario_to_be_checked(shop, cli):
    Path("tied.py").write_text(
        "import numpy as np, strategies\n"
        "class Tied(strategies.Scorer):\n"
        "    def accept(self, history):\n"
        "        if history.n_items < 30:\n"
        "            raise strategies.InputError('it knows 30 items')\n"
        "    def score(self, history, consumers, rng):\n"
        "        return np.zeros(history.n_items - 1)\n"
    )
    assert "--scenario" in cli("check", "tied.py:Tied", "--examples", 3).err
    result = cli("check", "tied.py:Tied", "--scenario", shop, "--examples", 3)
    assert result.code == 1
    assert "FAILED  right_shape" in result.out
