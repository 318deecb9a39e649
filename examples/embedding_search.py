"""Finds the sentence that answers a question, with a quantized encoder."""

from sentence_transformers import SentenceTransformer

import qcompile

SENTENCES = [
    "Bread rises because yeast gives off carbon dioxide.",
    "The Moon's gravity causes the tides.",
    "A violin has four strings.",
]

model = qcompile.compile(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))
vectors = model.encode(["Why does the sea rise and fall?", *SENTENCES], normalize_embeddings=True)
print(SENTENCES[(vectors[1:] @ vectors[0]).argmax()])
