import msgspec

from edgefleet_agent.state.spool import MAX_IN_MEMORY, Spool
from edgefleet_ota.telemetry import Event, Metrics
from edgefleet_server.devices import inventory
from edgefleet_server.intake import telemetry
from tests.support.shortages import fill, no_more_files


def _metrics(requests):
    return Metrics(
        model="m",
        version="1",
        target="cpu",
        runtime="r",
        processor="cpu",
        seconds=1,
        requests=requests,
        errors=0,
        latency={},
        memory_bytes=0,
    )


def _bodies(spool, max_bytes=10**6):
    return [msgspec.json.decode(record.body) for record in spool.oldest(max_bytes).records]


def test_records_wait_across_a_restart_until_a_receipt_names_them(tmp_path):
    for number in range(5):
        Spool(tmp_path).add(_metrics(number))
    spool = Spool(tmp_path)
    sent = spool.oldest(10**6).records
    spool.forget_through("unknown")
    assert [it.id for it in spool.oldest(10**6).records] == [it.id for it in sent]
    for _ in range(2):
        spool.forget_through(sent[2].id)
    assert [body["requests"] for body in _bodies(Spool(tmp_path))] == [3, 4]


def test_overflow_drops_and_counts_metrics_and_keeps_events(tmp_path):
    spool = Spool(tmp_path, capacity=5)
    spool.add(Event("first", ""))
    for number in range(10):
        spool.add(_metrics(number))
    first, *metrics, loss = _bodies(spool)
    assert (first["code"], [it["requests"] for it in metrics]) == ("first", [6, 7, 8, 9])
    assert "6 metrics and 0 events were dropped" in loss["message"]


def test_a_batch_fits_its_packet(tmp_path):
    spool = Spool(tmp_path)
    for _ in range(20):
        spool.add(Event("long", "é" * 500))
    assert 2000 < len(msgspec.json.encode(spool.oldest(5000))) <= 5000


def test_a_ruined_spool_starts_again_and_says_so(tmp_path):
    (tmp_path / "telemetry.db").write_bytes(b"ruin" * 2000)
    spool = Spool(tmp_path)
    for code in ("during", "after"):
        spool.add(Event(code, ""))
    assert [body["code"] for body in _bodies(spool)] == ["during", "telemetry_lost", "after"]


def test_too_many_open_files_costs_no_record(tmp_path):
    (spool := Spool(tmp_path)).add(_metrics(0))
    for number in (1, 3):  # The first batch from memory is lost on its way.
        with no_more_files():
            spool.add(_metrics(number))
            (from_memory,) = spool.oldest(10**6).records
        spool.add(_metrics(number + 1))
    spool.forget_through(from_memory.id)  # It is on the disk by now, behind the others.
    assert [body["requests"] for body in _bodies(spool)] == [0, 1, 2, 4]


def test_what_memory_cannot_hold_on_a_full_disk_is_counted(small_disk):
    fill(small_disk)
    (spool := Spool(small_disk)).add(Event("first", ""))
    for number in range(MAX_IN_MEMORY + 2):
        spool.add(_metrics(number))
    (small_disk / "filler").unlink()
    first, second, *_, loss = _bodies(spool)
    assert (first["code"], second["requests"]) == ("first", 3)
    assert "3 metrics and 0 events were dropped" in loss["message"]


def test_what_a_full_disk_would_not_delete_is_not_counted_again(site, small_disk, monkeypatch):
    def send(spool):
        batch = spool.oldest(10**6)
        with site.server.fleet.write() as work:
            new = telemetry.store(work, [(inventory.find_device(work, "one"), batch)])
        spool.forget_through(batch.records[-1].id)
        return new

    site.enrol("one")
    (spool := Spool(small_disk)).add(_metrics(100))
    fill(small_disk)
    assert send(spool) == 1
    spool.add(_metrics(1))
    assert send(spool) == 1
    monkeypatch.setattr(telemetry, "REMEMBERED_SECONDS", 0)
    list(telemetry.forget_old_records(site.server.fleet))
    assert send(Spool(small_disk)) == 0
