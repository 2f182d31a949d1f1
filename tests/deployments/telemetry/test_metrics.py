from rehost.deployments.telemetry import series
from rehost.deployments.telemetry.metrics import UserMetrics


def test_a_scripts_labels_do_not_clash_with_those_that_are_set_for_it():
    UserMetrics("m").record("histogram", "clash", 1, {"replica": "mine", "le": "x", "__a": "y"})
    text = series.as_text({"r1": series.families()}).decode()
    labels = 'model="m",replica="r1",user___a="y",user_le="x",user_replica="mine"'
    assert f"user_clash_count{{{labels}}} 1.0" in text
