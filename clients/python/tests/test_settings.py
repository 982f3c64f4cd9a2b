"""What the client refuses or converts before it sends anything. No test here opens a connection."""

import inspect
import random
from datetime import datetime, timedelta, timezone

import pytest

import podherd
from podherd import _requests, _warnings, v1
from podherd._endpoint import Endpoint
from podherd.v1 import service_pb2


@pytest.fixture
def token(tmp_path):
    (tmp_path / "token").write_text("secret\n")
    return tmp_path / "token"


@pytest.mark.parametrize("address", ["podherd.test:1", "192.0.2.1:1", "localhost.test:1", "dns://192.0.2.1/localhost"])
def test_a_token_is_not_sent_in_the_clear_unless_asked(address, token):
    with pytest.raises(podherd.ConfigurationError, match="in the clear"):
        Endpoint(address, token_file=token)
    assert Endpoint(address, token_file=token, allow_plaintext_token=True).metadata()
    assert Endpoint(address, token_file=token, tls=True).metadata()


@pytest.mark.parametrize("address", ["localhost:1", "127.0.0.2:1", "[::1]:1"])
def test_loopback_may_have_a_token(address, token):
    assert Endpoint(address, token_file=token).metadata() == (("authorization", "Bearer secret"),)


def test_bad_settings_are_named(token, tmp_path):
    (tmp_path / "two").write_text("secret one\n")
    for problem, options in {
        "token_file: can't read": {"token_file": tmp_path / "absent"},
        "must hold one token": {"token_file": tmp_path / "two"},
        "ca_file: .* PEM": {"ca_file": token},
        "given together": {"cert_file": token},
        "HOST:PORT": {"address": "http://127.0.0.1:1"},
    }.items():
        with pytest.raises(podherd.ConfigurationError, match=problem) as raised:
            podherd.Client(**options)
        assert "secret" not in str(raised.value)


def test_zero_and_unset_stay_apart():
    options = {"wait_for_tasks": 0, "timeout": timedelta(seconds=1.5), "evict_unmanaged": False}
    request = _requests.build(v1.DrainNodeRequest, options, override_budgets=v1.OverrideBudgets(), dry_run=None)
    assert {field.name for field, _ in request.ListFields()} == {*options, "override_budgets"}
    assert request.timeout.ToMilliseconds() == 1500


def test_a_string_is_not_a_list_and_a_misspelt_filter_is_not_ignored():
    with pytest.raises(TypeError, match="namespaces must be a list"):
        _requests.build(v1.ListTasksRequest, {"namespaces": "batch"})
    with pytest.raises(TypeError, match="'namespace'"):
        _requests.build(v1.ListTasksRequest, {"namespace": "batch"})
    with pytest.raises(TypeError, match="states must be a list"):
        _requests.build(v1.ListTasksRequest, {"states": v1.TASK_STATE_FAILED})


def test_a_time_keeps_its_zone_and_needs_one():
    noon = datetime(2026, 1, 2, 12, 0, 0, 500, timezone(timedelta(hours=2)))
    after = _requests.build(v1.ListTasksRequest, {"ended_after": noon}).ended_after
    assert after.ToDatetime(timezone.utc) == noon
    assert _requests.build(v1.ListTasksRequest, {"ended_before": after}).ended_before == after
    with pytest.raises(ValueError, match="ended_after must have a time zone"):
        _requests.build(v1.ListTasksRequest, {"ended_after": noon.replace(tzinfo=None)})
    for wrong in (noon.date(), noon.timestamp(), timedelta(hours=1)):
        with pytest.raises(TypeError, match="ended_before must be a datetime"):
            _requests.build(v1.SummarizeTasksRequest, {"ended_before": wrong})


def test_a_list_that_reaches_past_the_history_warns_at_its_first_page(caplog):
    partial = v1.ListTasksResponse(complete_since={"seconds": 86_400})
    _warnings.of_list(v1.ListTasksRequest(), v1.ListTasksResponse())
    _warnings.of_list(v1.ListTasksRequest(), partial)
    _warnings.of_list(v1.ListTasksRequest(page_token="second"), partial)
    [warning] = caplog.messages
    assert "before 1970-01-02T00:00:00Z" in warning


def test_a_list_of_jobs_warns_of_its_gaps_at_its_first_page(caplog):
    page = v1.ListJobsResponse(gaps=[{"cause": "Dropped", "end": {"seconds": 86_400}}, {"cause": "Missed"}])
    request = _requests.build(v1.ListJobsRequest, {"ended_after": datetime.now().astimezone(), "newest_first": True})
    _warnings.of_job_list(request, page)
    _warnings.of_job_list(v1.ListJobsRequest(page_token="second"), page)
    forgotten, unseen = caplog.messages
    assert "Jobs that ended before 1970-01-02T00:00:00Z" in forgotten
    assert "did not see them" in unseen


@pytest.mark.parametrize("rpc", service_pb2.DESCRIPTOR.services_by_name["PodLifecycleService"].methods)
def test_both_clients_offer_every_field_of_every_rpc(rpc):
    name = "".join(f"_{c.lower()}" if c.isupper() else c for c in rpc.name)[1:]
    name = {"watch_task_states": "watch", "watch_job_states": "watch_jobs"}.get(name, name)
    blocking, aio = (inspect.signature(getattr(kind, name)).parameters for kind in (podherd.Client, podherd.aio.Client))
    assert blocking == aio
    offered = {"cluster", "page_token", "resume_token", "allow_batches", *blocking}
    for parameter in blocking.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            offered |= parameter.annotation.__args__[0].__optional_keys__
    assert set(rpc.input_type.fields_by_name) <= offered


def test_pod_operator_keys_have_airflows_own_label_values():
    from airflow.providers.cncf.kubernetes.pod_generator import make_safe_label_value

    rng = random.Random(1)
    for _ in range(2000):
        ids = ["".join(rng.choices("aZ09aZ09_.-:+é ", k=rng.choice([1, 3, 63, 64, 90]))) for _ in range(2)]
        ids.append("a" * rng.randrange(60, 66))
        assert podherd.keys.airflow_pod_operator(*ids, 2) == "/".join([*map(make_safe_label_value, ids), "2", "-1"])
