"""Prints as JSON what vLLM generates. Takes the JSON of LLM's arguments, and of the prompts."""

import json
import sys

import vllm


def expert_values(worker):
    parameters = worker.get_model().named_parameters()
    return sum(each.numel() for name, each in parameters if ".routed_experts.w" in name)


if __name__ == "__main__":
    llm = vllm.LLM(**json.loads(sys.argv[1]))
    if "pipeline_parallel_size" in sys.argv[1]:
        # This makes the stages' buffers, but an eager vLLM on the CPU leaves it out.
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
    greedy = vllm.SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
    answers = [each.outputs[0] for each in llm.generate(json.loads(sys.argv[2]), greedy)]
    report = {
        "texts": [each.text for each in answers],
        "tokens": [list(each.token_ids) for each in answers],
        "logprobs": [
            [step[token].logprob for step, token in zip(each.logprobs, each.token_ids, strict=True)]
            for each in answers
        ],
        "expert_values": sum(llm.collective_rpc(expert_values)),
    }
    print("generated", json.dumps(report))
