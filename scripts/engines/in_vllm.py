"""Runs in vLLM's own environment, on a CPU: `in_vllm.py TARGET HEAD METHOD`. Its loader must take every tensor."""

import os
import sys
import tempfile

import torch
from safetensors.torch import load_file

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo")


def main(target: str, head: str, method: str) -> None:
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import get_model_architecture

    speculation = {"method": method, "model": head, "num_speculative_tokens": 3}
    config = EngineArgs(
        target, speculative_config=speculation, dtype="float32", enforce_eager=True, max_model_len=512
    ).create_engine_config()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        initialize_model_parallel()
        model = get_model_architecture(config.speculative_config.draft_model_config)[0](vllm_config=config)
    own = {
        name: parameter for name, parameter in model.named_parameters() if "embed_tokens" not in name
    }  # that is the target's
    for parameter in own.values():
        parameter.data.fill_(torch.nan if parameter.is_floating_point() else -1)
    tensors = {
        name: tensor for name, tensor in load_file(f"{head}/model.safetensors").items() if name != "t2d"
    }  # d2t says the same
    model.load_weights(tensors.items())
    # It fuses and renames tensors, so they are compared as one bag of values.
    found, expected = (
        torch.cat([t.detach().flatten().float() for t in side.values()]).sort().values for side in (own, tensors)
    )
    same = torch.equal(found, expected)
    print(
        f"vLLM: {type(model).__name__} {'holds exactly' if same else 'DOES NOT HOLD'} the values of all "
        f"{len(tensors)} tensors"
    )
    sys.exit(not same)


if __name__ == "__main__":
    main(*sys.argv[1:])
