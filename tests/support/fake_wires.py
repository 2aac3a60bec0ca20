"""What each kind of model server takes and sends."""

import codecs
import json
import re
from dataclasses import dataclass, field, replace
from threading import Event

KINDS = ("vllm", "sglang", "sglang-incremental", "llamacpp")
ROUTES = {"vllm": "/v1/completions", "sglang": "/generate", "llamacpp": "/completion"}
VLLM_TOKEN_ROUTE = "/inference/v1/generate"
CACHED_TOKENS = 3
IMAGE_TOKENS = 50  # that each image adds to a prompt
MEDIA_MARKER = "<__media_7Qx__>"


@dataclass
class Asked:
    """A request for generation, as the server understood it."""

    body: dict
    headers: dict
    prompt: list
    max_tokens: int
    stop_ids: list
    schema: dict | None
    choices: list | None
    top_logprobs: int | None
    images: list = field(default_factory=list)
    events_sent: int = 0
    was_abandoned: Event = field(default_factory=Event)

    @property
    def prompt_tokens(self):
        return len(self.prompt) + IMAGE_TOKENS * len(self.images)


def read_request(owner, body, headers):
    if owner == "vllm":
        constraint = body.get("structured_outputs", {})
        wanted = body["max_tokens"], body["stop_token_ids"], constraint.get("json"), constraint.get("choice")
        return Asked(body, headers, body["prompt"], *wanted, body.get("logprobs"))
    if owner == "sglang":
        given = body["sampling_params"]
        choices = given["regex"][1:-1].replace("\\", "").split("|") if "regex" in given else None
        wanted = given["max_new_tokens"], given["stop_token_ids"], json.loads(given.get("json_schema", "null")), choices
        return Asked(body, headers, body["input_ids"], *wanted, body.get("top_logprobs_num"))
    choices = [json.loads(literal) for literal in re.findall(r'"(?:[^"\\]|\\.)*"', body.get("grammar", ""))] or None
    wanted = body.get("n_predict"), [], body.get("json_schema"), choices
    return Asked(body, headers, body["prompt"], *wanted, body["n_probs"] or None)


def read_with_images(owner, body, headers, encode):
    """Beside images, each server takes its prompt in another way."""
    if owner == "vllm" and "content_parts" in body:
        plain, images = body["sampling_params"] | {"prompt": body["token_ids"]}, body["content_parts"]
    elif owner == "sglang" and "image_data" in body:
        plain, images = body | {"input_ids": encode(body["text"])}, body["image_data"]
    elif owner == "llamacpp" and isinstance(prompt := body["prompt"], dict):
        plain, images = body | {"prompt": encode(prompt["prompt_string"])}, prompt["multimodal_data"]
    else:
        plain, images = body, []
    return replace(read_request(owner, plain, headers), body=body, images=images)


def logprob_of(token):
    return -token / 1000


def _top(asked, token):
    return [(token + rank, logprob_of(token + rank)) for rank in range(asked.top_logprobs)]


def vllm_events(asked, groups, finish):
    yield {"choices": [{"index": 0, "text": "", "token_ids": [], "prompt_token_ids": asked.prompt}]}
    for ids in groups:
        choice = {"index": 0, "text": "", "finish_reason": None, "token_ids": ids}
        if asked.top_logprobs is not None:
            tops = [{f"token_id:{other}": logprob for other, logprob in _top(asked, token)} for token in ids]
            choice["logprobs"] = {"token_logprobs": list(map(logprob_of, ids)), "top_logprobs": tops}
        yield {"choices": [choice]}
    if finish:
        yield {"choices": [{"index": 0, "text": "", "finish_reason": finish, "token_ids": []}]}
        usage = {"prompt_tokens": asked.prompt_tokens, "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}}
        yield {"choices": [], "usage": usage}


def sglang_events(asked, groups, finish, is_incremental):
    seen = []
    for count, ids in enumerate(groups or [[]], 1):
        seen = seen + ids
        sent = ids if is_incremental else seen
        reason = {"type": finish} if finish and count >= len(groups) else None
        meta = {"finish_reason": reason, "completion_tokens": len(seen), "cached_tokens": CACHED_TOKENS}
        meta["prompt_tokens"] = asked.prompt_tokens
        if asked.top_logprobs is not None:
            meta["output_token_logprobs"] = [[logprob_of(token), token, None] for token in sent]
            meta["output_top_logprobs"] = [[[p, other, None] for other, p in _top(asked, token)] for token in sent]
        # The list of all ids is a live one, so it may have grown since they were counted.
        ahead = [] if is_incremental or count >= len(groups) else groups[count][: count % 2]
        yield {"text": "", "output_ids": sent + ahead, "meta_info": meta}


def llamacpp_events(asked, ids, finish, vocabulary):
    """Like the real server, it sends no event for a token that ends inside a character."""
    utf8, content = codecs.getincrementaldecoder("utf-8")("replace"), ""
    for count, token in enumerate(ids, 1):
        is_hidden = token in vocabulary.controls and vocabulary.controls[token].special
        content += utf8.decode(b"" if is_hidden else vocabulary.token_bytes.get(token, b""))
        if not utf8.getstate()[0]:
            event = {"content": content, "tokens": [token], "stop": False, "tokens_predicted": count}
            event["tokens_evaluated"] = asked.prompt_tokens
            if asked.top_logprobs:
                top = [{"id": other, "logprob": logprob} for other, logprob in _top(asked, token)]
                event["completion_probabilities"] = [{"id": token, "logprob": logprob_of(token), "top_logprobs": top}]
            yield event
            content = ""
    if finish:
        stop_type = "eos" if finish == "stop" else "limit"
        yield {"stop": True, "stop_type": stop_type, "tokens_predicted": len(ids), "timings/cache_n": CACHED_TOKENS}
