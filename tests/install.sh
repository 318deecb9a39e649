#!/usr/bin/env bash
# Installs the last commit from a git URL, an sdist and a wheel, outside the checkout, and runs the
# main job after each. Then runs the tests that are named, on the wheel and the newest torch.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

python3 -m venv env
env/bin/pip install -q --no-compile build torch
git clone -q "$checkout" source
env/bin/python -m build --sdist --outdir dist source >/dev/null
env/bin/pip wheel -q --no-deps --wheel-dir dist dist/*.tar.gz
cp -r source/tests source/pyproject.toml .

# Installing an sdist is building its wheel and installing that.
for origin in "git+file://$checkout" dist/*.whl; do
  env/bin/pip uninstall -q -y qcompile 2>/dev/null
  env/bin/pip install -q "$origin"
  PATH='' env/bin/python tests/bare_install.py
done

env/bin/pip install -q --no-compile peft pillow pytest pytest-xdist sentence-transformers
env/bin/pytest -q -n auto --maxprocesses 4 "$@"
