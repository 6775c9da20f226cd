import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openllm.backends.gpu_support import choose_gpus
from openllm.machine.devices import Machine, Placement, assign, detect_machine, parse_visible
from openllm.server.config import ServiceSettings
from openllm_core.exceptions import GpuNotAvailableError, ValidationError

CPU = Machine(cores=(0, 4, 1, 5, 2, 6, 3, 7), num_cpus=4)
GPUS = Machine(cores=(0, 1), num_cpus=2, gpus=("4", "5", "6", "7"))


def gpus_of(placements):
    return [",".join(placement.gpus) for placement in placements]


@pytest.mark.parametrize("per_resource", [1, 0.1, "round_robin", "conserved"])
def test_the_whole_cpu_is_one_resource(per_resource):
    assert assign(CPU, workers_per_resource=per_resource) == [Placement()]


@pytest.mark.parametrize("asked", [{"workers_per_resource": 2}, {"num_workers": 2, "workers_per_resource": 3}])
def test_cpu_workers_split_the_cores_and_the_quota(asked):
    halves = [Placement(cores=(0, 4, 1, 5), num_threads=2), Placement(cores=(2, 6, 3, 7), num_threads=2)]
    assert assign(CPU, **asked) == halves


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(2, 64), st.integers(0, 64))
def test_each_core_goes_to_exactly_one_worker(num_workers, num_spare):
    cores = tuple(range(num_workers + num_spare))
    shares = [
        placement.cores for placement in assign(Machine(cores=cores, num_cpus=len(cores)), num_workers=num_workers)
    ]
    assert len(shares) == num_workers
    assert sum(shares, ()) == cores
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_more_workers_than_cores_are_refused():
    with pytest.raises(ValidationError, match=r"9 workers .* 8"):
        assign(CPU, num_workers=9)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, ["4", "5", "6", "7"]),
        ({"workers_per_resource": "round_robin", "device": ["all"]}, ["4", "5", "6", "7"]),
        ({"workers_per_resource": "conserved"}, ["4,5,6,7"]),
        ({"workers_per_resource": 0.5}, ["4,5", "6,7"]),
        ({"workers_per_resource": 0.1}, ["4,5,6,7"]),
        ({"num_workers": 3}, ["4", "5", "6"]),
        ({"device": ["3", "cuda:1", "3"]}, ["7", "5"]),
        ({"device": ["GPU-8f3a"]}, ["GPU-8f3a"]),
        ({"device": ["cpu"]}, [""]),
    ],
)
def test_gpus_are_shared_out(asked, expected):
    assert gpus_of(assign(GPUS, **asked)) == expected


@pytest.mark.parametrize(("asked", "expected"), [({}, "all"), ({"device": ["1", "3"]}, ["0", "1"])])
def test_a_worker_knows_whether_its_gpus_were_named(asked, expected):
    settings = ServiceSettings.of(api_workers=1, **asked)
    (placement,) = settings.placements(GPUS)
    assert settings.llm_keywords(placement)["device"] == expected


def test_workers_on_one_gpu_share_its_memory():
    settings = ServiceSettings.of(device=["0", "1"], api_workers=3, gpu_memory_utilization=0.8)
    placements = settings.placements(GPUS)
    assert gpus_of(placements) == ["4", "5", "4"]
    assert [settings.llm_keywords(placement)["gpu_memory_utilization"] for placement in placements] == [0.4, 0.8, 0.4]


@pytest.mark.parametrize(
    ("given_settings", "expected"),
    [({"tensor_parallel_size": 2}, ["4,5", "6,7"]), ({"pipeline_parallel_size": 2}, ["4,5,6,7"])],
)
def test_a_worker_gets_the_gpus_that_its_parallelism_needs(given_settings, expected):
    assert gpus_of(ServiceSettings.of(**given_settings).placements(GPUS)) == expected


@pytest.mark.parametrize(
    ("machine", "device"),
    [(CPU, "0"), (CPU, "all"), (GPUS, "4"), (GPUS, "tpu"), (Machine(cores=(0,), num_cpus=1, gpus=("GPU-a",)), "GPU-b")],
)
def test_a_device_that_is_not_there_is_named(machine, device):
    with pytest.raises(GpuNotAvailableError, match=repr(device)):
        assign(machine, device=[device])


@pytest.mark.parametrize(
    ("value", "expected"),
    [("", ()), ("-1", ()), ("2, 0", ("2", "0")), ("0,2,-1,1", ("0", "2")), ("GPU-a,MIG-b", ("GPU-a", "MIG-b"))],
)
def test_visible_devices_are_read_as_the_driver_reads_them(value, expected):
    assert parse_visible(value) == expected


def test_only_gpus_that_exist_are_found(monkeypatch):
    monkeypatch.setattr("openllm.machine.devices._count_nvidia_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0,2,3")
    assert detect_machine().gpus == ("1", "0")
    with pytest.raises(GpuNotAvailableError, match="give its index"):
        choose_gpus("ctranslate", ["GPU-a"])


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_a_worker_sees_only_its_own_gpus(variable, monkeypatch):
    environment = {}
    monkeypatch.setattr("os.environ", environment)
    machine = Machine(cores=(0,), num_cpus=1, gpus=("0", "1", "2", "3"), gpu_variable=variable)
    assign(machine, num_workers=2)[1].apply()
    assert environment == {variable: "2,3"}
