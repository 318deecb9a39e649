"""A chat that keeps an 8-bit cache between turns. Each argument is one message."""

import sys

import transformers

import qcompile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer, model = transformers.AutoTokenizer.from_pretrained(NAME), qcompile.load(NAME)
cache, messages = qcompile.KVCache(model.config, kv_cache_dtype="int8"), []
for text in sys.argv[1:] or ["What is the capital of France?", "And of Italy?"]:
    messages.append({"role": "user", "content": text})
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, cache=cache, max_new_tokens=32, do_sample=False)
    answer = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    print(f"> {text}\n{answer}")
