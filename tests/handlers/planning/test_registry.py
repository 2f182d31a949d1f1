import pytest
from rehost.configs import ConfigError
from rehost.handlers.planning.detection import registry
from support import REPOSITORY, write
from support.local import planned

SCRIPT = {"code/inference.py": "def model_fn(d): pass\ndef predict_fn(d, m): pass\n"}


def test_every_contract_is_found_and_has_its_own_place_in_the_order():
    orders = [contract.order for contract in registry.contracts().values()]
    folders = list(REPOSITORY.glob("handlers/contracts/*/contract.py"))
    assert (orders, len(orders)) == (sorted(set(orders)), len(folders))
    assert list(registry.contracts())[-1] == "sagemaker"  # It takes any script.


def test_a_contracts_keys_are_keys_of_args(tmp_path):
    archive = planned(write(tmp_path, SCRIPT), raw_body=True, cortex={"poll_s": 3}).archive
    keys = [key for contract in registry.contracts().values() for key in contract.keys]
    found = {key.name: key.of(archive) for key in keys}
    assert (found["raw_body"], found["cortex.poll_s"], found["app"]) == (True, 3, None)


def test_a_key_that_is_only_for_one_contract_is_refused_by_the_others(tmp_path):
    message = "args.envelope is for a TorchServe handler, not for sagemaker."
    with pytest.raises(ConfigError, match=message):
        planned(write(tmp_path, SCRIPT), envelope="json")
