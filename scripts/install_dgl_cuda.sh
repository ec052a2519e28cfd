#!/usr/bin/env bash
# Make a new environment with graphattn, torch 2.3.1 and DGL 2.3.0 for CUDA 12 (Linux, x86-64).
# It needs micromamba, and no GPU.
set -euo pipefail

fail() { echo "$1" >&2; exit 2; }
[ $# -eq 1 ] || fail "usage: $0 FOLDER"
[ "$(uname -sm)" = "Linux x86_64" ] || fail "this build of DGL is for Linux on x86-64"
command -v micromamba > /dev/null || fail "micromamba is not on the PATH; install it first"
[ ! -e "$1" ] || fail "$1 exists; name a new folder, or remove that one"
prefix=$(realpath -m "$1")
source=$(realpath "$(dirname "$0")/..")

micromamba create --yes --prefix "$prefix" --override-channels --channel conda-forge \
    python=3.11 pip metis=5.1.1 libgomp libstdcxx

# DGL goes in alone. Its recipe would add TensorFlow and a second set of CUDA libraries, and it
# finds the two that it needs (cuBLAS, cuSPARSE) among those that torch's wheel loads.
cat > "$prefix/dgl.lock" <<LOCK
@EXPLICIT
https://conda.anaconda.org/conda-forge/linux-64/dgl-2.3.0-cuda120py311h6545910_0.conda#0c64624ab7f19b93debc14bfaff358a5
LOCK
micromamba install --yes --prefix "$prefix" --file "$prefix/dgl.lock"

# GraphBolt does not load beside torch's wheel and would stop `import dgl`. Only DGL's distributed
# sampling uses it. The file is a hard link into micromamba's cache, so it is replaced, not emptied.
graphbolt=$prefix/lib/python3.11/site-packages/dgl/graphbolt/__init__.py
rm "$graphbolt"
touch "$graphbolt"

"$prefix/bin/python" -m pip install torch==2.3.1 torchvision==0.18.1 torchdata==0.7.1 "numpy<2" \
    pyyaml --editable "$source"
echo "Done. Try: $prefix/bin/graphattn doctor"
