#!/bin/sh
# Cross-compiles the kernels' standalone test for both Arm builds, and runs it under qemu-user.
set -eu
cd "$(dirname "$0")/.."

for tool in aarch64-linux-gnu-g++ qemu-aarch64; do
  command -v $tool >/dev/null || {
    echo "$tool is missing. On Debian or Ubuntu: apt-get install g++-aarch64-linux-gnu qemu-user" >&2
    exit 2
  }
done
mkdir -p build/neon

# The flags are those of CMakeLists.txt. The processor is the plainest that the build is chosen for.
check() {
  isa=$1 architecture=$2 processor=$3
  echo "== $isa on $processor"
  aarch64-linux-gnu-g++ -std=c++17 -O3 -Wall -march="$architecture" -DPW_ISA="$isa" -DPW_ISA_"$isa" \
    -ffp-contract=off -fno-strict-aliasing -fno-tree-slp-vectorize \
    -static -pthread -Iops/cpu/native tests/ops/cpu/standalone.cpp -o "build/neon/$isa"
  qemu-aarch64 -cpu "$processor" "build/neon/$isa"
}

check neon armv8.2-a+dotprod neoverse-n1
check neon_bf16 armv8.2-a+dotprod+bf16 max
