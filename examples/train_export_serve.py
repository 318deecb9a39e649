"""Fine-tunes a classifier on the numerics that it will be served with, and ships it."""

import tempfile
from pathlib import Path

import torch
import transformers

import qcompile

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = ["complaint", "praise"]
TEXTS = ["It broke in a day.", "I love it.", "A waste of money.", "Works beautifully."]

torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).train()
qcompile.compile(model, quantize_training=True)
batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for _ in range(10):
    model(**batch, labels=torch.tensor([0, 1, 0, 1])).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "classifier.pt2")
    torch.export.save(qcompile.export(model.eval(), (), batch), path)
    served = torch.export.load(path).module()  # needs only torch and `import qcompile`

request = tokenizer(["What a wonderful little thing."], return_tensors="pt")
print(LABELS[served(**request).logits.argmax()])
