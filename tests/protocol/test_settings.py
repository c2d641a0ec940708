import pytest

from trainvitals.protocol import settings
from trainvitals.protocol.catalogue import SIGNALS
from trainvitals.protocol.settings import SettingsError
from trainvitals.transport.identity import name_from_launcher


def test_flags_override_variables_override_the_file(folder):
    (folder / "a.toml").write_text('interval = 3\nrun = "file"\narchive = "file"')
    variables = {
        "TRAINVITALS_CONFIG": str(folder / "a.toml"),
        "TRAINVITALS_RUN": "variable",
        "TRAINVITALS_ARCHIVE": "variable",
    }
    loaded = settings.load(None, {"archive": "flag", "run": None}, variables)
    assert (loaded.interval, loaded.run, loaded.archive) == (3, "variable", "flag")


@pytest.mark.parametrize(
    "text",
    [
        'interval = 5\nsignals = ["grad", "param"]\nwait_seconds = 2.0',
        '\ufeffInterval = "5"\r\n\r\nSIGNALS = "Grad; param,"\r\nwait-seconds = 2\r\n',
    ],
)
def test_file_as_people_type_it(folder, text):
    (folder / "a.toml").write_bytes(text.encode())
    assert settings.given(folder / "a.toml", None, {}) == {
        "interval": 5,
        "signals": ("grad", "param"),
        "wait_seconds": 2,
    }


@pytest.mark.parametrize(
    ("variable", "value", "hint"),
    [
        ("INTERVAL", "0", ">= 1"),
        ("INTERVAL", "often", "int"),
        ("INTERVALL", "5", "did you mean interval"),
        ("SIGNALS", "grad,activations", "did you mean activation"),
        ("ENDPOINT", "/tmp/x.sock", "ipc://"),
        ("ENDPOINT", "ipc:///" + "x" * 120, "107"),
        ("LISTEN", "ipc:///tmp/x", "tcp://HOST:PORT"),
        ("METRICS", "9877", "HOST:PORT"),
        ("METRICS", "localhost:99999", "range"),
        ("FUSED", "perhaps", "bool"),
    ],
)
def test_bad_setting_names_key_and_value(variable, value, hint):
    with pytest.raises(SettingsError) as raised:
        settings.load(None, None, {f"TRAINVITALS_{variable}": value})
    assert all(part in str(raised.value) for part in (f"TRAINVITALS_{variable}", value, hint))


def test_variables_that_kubernetes_injects_are_not_settings():
    injected = ("PORT", "SERVICE_HOST", "METRICS_PORT", "METRICS_SERVICE_PORT", "PORT_9877_TCP")
    assert settings.given(None, None, {f"TRAINVITALS_{name}": "x" for name in injected}) == {}


def test_all_means_every_signal():
    assert settings.load(None, None, {"TRAINVITALS_SIGNALS": "ALL"}).signals == tuple(SIGNALS)[:-2]


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, ""),
        ({"TORCHELASTIC_RUN_ID": "none"}, ""),
        ({"TORCHELASTIC_RUN_ID": "77"}, "train-77"),
        ({"TORCHELASTIC_RUN_ID": "0b8f1c2e-aaaa-4bbb-8ccc-0123456789ab"}, "train-0b8f1c2e"),
        ({"SLURM_JOB_ID": "9", "SLURM_JOB_NAME": "llama", "TORCHELASTIC_RUN_ID": "77"}, "llama-9"),
        ({"KUBERNETES_SERVICE_HOST": "x", "MASTER_ADDR": "gpt-7b-master-0"}, "gpt-7b"),
        ({"KUBERNETES_SERVICE_HOST": "x", "MASTER_ADDR": "localhost"}, ""),
    ],
)
def test_run_name_from_the_launcher(variables, name):
    assert name_from_launcher(variables, "train") == name
