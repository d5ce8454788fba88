"""Compress sentence embeddings, and measure the recall of a maximum inner product search.

Needs torch and transformers, and downloads all-MiniLM-L6-v2. The text is Python's own manual.
"""

import re
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

import anypca

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
encoder = AutoModel.from_pretrained(MODEL_NAME)


@torch.inference_mode()
def embed_sentences(sentences):
    tokens = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
    summed = (encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(summed)


def find_neighbors(queries, documents):
    return (queries @ documents.T).topk(10).indices


text = " ".join(" ".join(topics.values()).split())
sentences = sorted(set(re.findall(r"[A-Z][\w ,\"()-]{30,200}\.", text)), key=len)
sentences = sentences[: int(sys.argv[1]) if sys.argv[1:] else None]
batches = [sentences[start : start + 64] for start in range(0, len(sentences), 64)]
embeddings = torch.cat([embed_sentences(batch) for batch in batches])
is_query = torch.arange(len(embeddings)) % 10 == 0
queries, documents = embeddings[is_query], embeddings[~is_query]
expected = find_neighbors(queries, documents)


def compute_recall(model):
    actual = find_neighbors(model.transform(queries), model.transform(documents))
    return (actual[:, :, None] == expected[:, None, :]).any(2).float().mean()


# Inner products depend on the origin, so the fit must not center the data.
full_model = anypca.fit(documents, variance=1.0, center=False)
for variance_ratio in (0.5, 0.8, 0.9, 0.99):
    model = full_model.truncate(variance=variance_ratio)
    centered_model = anypca.fit(documents, model.n_components)
    print(
        f"{variance_ratio:.0%} of the variance: {model.n_components} dimensions, "
        f"recall@10 {compute_recall(model):.1%} ({compute_recall(centered_model):.1%} if centered)"
    )
