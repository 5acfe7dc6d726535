#!/usr/bin/env bash
# Adopts libmla by each documented route, outside the checkout, as a new user would.
# usage: tests/routes.sh BUILD [ROUTE...]    BUILD is a finished build of the checkout's HEAD
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
build=$(realpath "$1")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Unoptimized, since these are tests of building.
quick=(-DMLA_GPU=none -DCMAKE_BUILD_TYPE=None)
url=file://$root

# The tarball, unpacked where it was not made, is the installed libmla of the other routes.
cpack --config "$build/CPackConfig.cmake" -B packages
mkdir prefix
tar -xf packages/libmla-*.tar.gz -C prefix --strip-components 1
libdir=$(dirname "$(find "$work/prefix" -name libmla.a)")
installed() { PKG_CONFIG_PATH=$libdir/pkgconfig LD_LIBRARY_PATH=$libdir "$@"; }
flags() { installed pkg-config "$@" mla | xargs -n 1; }

# A project in the given languages, which gets libmla by the given lines.
consume() {
  local name=$1 languages=$2 lines=$3
  shift 3
  mkdir "$name"
  cp "$root"/examples/{decode.c,example.h} "$name"
  cat >"$name/CMakeLists.txt" <<TEXT
cmake_minimum_required(VERSION 3.25)
project(server LANGUAGES $languages)
$lines
add_executable(with_shared decode.c)
target_link_libraries(with_shared PRIVATE mla::mla)
add_executable(with_static decode.c)
target_link_libraries(with_static PRIVATE mla::static)
TEXT
  cmake -S "$name" -B "$name/build" --log-level=WARNING "$@"
  cmake --build "$name/build" --parallel "$(nproc)"
  "$name/build/with_shared"
  "$name/build/with_static"
  [[ $(readelf -d "$name/build/with_static") != *libmla* ]]
}

route_deb() {
  [[ $(dpkg-deb --field packages/*.deb Depends) == *libstdc++6* ]]
  dpkg-deb --extract packages/*.deb deb
  deb/usr/bin/mla info
}

route_pkg_config() {
  local shared static
  mapfile -t shared < <(flags --cflags --libs)
  mapfile -t static < <(flags --cflags --libs --static | sed 's/^-lmla$/-l:libmla.a/')
  cc "$root/examples/decode.c" "${shared[@]}" -o with_shared
  installed ./with_shared
  cc "$root/examples/decode.c" "${static[@]}" -o with_static
  ./with_static
  c++ -std=c++14 "$root/examples/decode.cpp" "${static[@]}" -o from_cpp
  ./from_cpp
}

route_find_package() {
  consume found C 'find_package(mla 0.1 REQUIRED COMPONENTS static)' -DCMAKE_PREFIX_PATH="$work/prefix"
  cmake -S "$root/examples" -B examples --log-level=WARNING -DCMAKE_PREFIX_PATH="$work/prefix"
  cmake --build examples
  examples/mla_example_decode_cpp
}

route_subdirectory() {
  consume added 'C CXX' "add_subdirectory(\"$root\" libmla)" "${quick[@]}"
}

route_fetch_content() {
  consume fetched 'C CXX' "include(FetchContent)
FetchContent_Declare(mla GIT_REPOSITORY \"$url\" GIT_TAG $(git -C "$root" rev-parse HEAD))
FetchContent_MakeAvailable(mla)" "${quick[@]}"
}

route_mpi() {
  local shared
  mapfile -t shared < <(flags --cflags --libs)
  mpicc -O2 "$root/examples/sharded.c" "${shared[@]}" -lm -o sharded
  for ranks in 2 4; do
    installed timeout 300 mpirun --allow-run-as-root --oversubscribe --mca btl self,vader -n "$ranks" ./sharded
  done
}

route_rust() {
  # The tests run in the crate as a registry would deliver it.
  git clone --quiet "$url" checkout
  cargo package --quiet --no-verify --manifest-path checkout/Cargo.toml
  mkdir crate
  tar -xf checkout/target/package/*.crate -C crate --strip-components 1
  (cd crate && installed cargo clippy --all-targets -- -D warnings && installed cargo test)

  # With no libmla installed, a vendored dependency builds its own.
  cargo new --vcs none server
  cp "$root/src/bindings/rust/examples/decode.rs" server/src/main.rs
  mkdir server/.cargo
  (cd server && export CARGO_HOME=$work/cargo && cargo add mla-attention --git "$url" &&
    cargo vendor >vendor.toml && mv vendor.toml .cargo/config.toml && rm -r "$CARGO_HOME" &&
    PKG_CONFIG_LIBDIR=$work/none MLA_CMAKE_FLAGS=${quick[*]} cargo run --offline)
}

route_go() (
  # Go would remember where an earlier run's prefix was.
  export GOCACHE=$work/go-cache GOMODCACHE=$work/go-modules GOFLAGS=-modcacherw
  local package=$root/src/bindings/go module
  (cd "$package" && installed go vet ./... && installed go test -count 1 ./...)

  # Git takes the repository that the module's path names from this checkout.
  module=$(cd "$package" && go list -m)
  export GOPRIVATE=$module GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.$url.insteadOf \
    GIT_CONFIG_VALUE_0=https://${module%%.git/*} GIT_ALLOW_PROTOCOL=https:file GOPROXY=off
  mkdir fetching replacing
  cp "$package/examples/decode/main.go" fetching
  (cd fetching && go mod init server && go get "$module@$(git -C "$root" rev-parse HEAD)" && installed go run .)

  sed "s|$module|libmla|" "$package/examples/decode/main.go" >replacing/main.go
  (cd replacing && go mod init server &&
    go mod edit -require libmla@v0.0.0 -replace libmla="$package" && installed go run .)
)

# Tests an installed wheel. PyTorch, pytest and the engines come from the python3 on the path.
test_wheel() {
  if [[ ! -d venv ]]; then
    # The engines' tests need the CPU kernels optimized.
    CMAKE_ARGS=-DMLA_GPU=none python3 -m pip wheel --quiet --no-deps "git+$url"
    python3 -m venv --system-site-packages venv
    venv/bin/pip install --quiet ./libmla-*.whl
  fi
  venv/bin/python -m pytest -q -p no:cacheprovider --basetemp "$work/pytest" -rs "$@"
}

route_python() { test_wheel "$root/tests/python"; }
route_quick_engine() { test_wheel "$root/tests/engines/test_vllm.py::test_sparse"; }
route_engines() { test_wheel -s "$root/tests/engines"; }

routes=("$@")
((${#routes[@]} > 0)) || routes=(deb pkg_config find_package subdirectory fetch_content mpi rust go python engines)
for route in "${routes[@]}"; do
  printf '\n-- %s (at %d s)\n' "$route" "$SECONDS"
  "route_$route"
done
