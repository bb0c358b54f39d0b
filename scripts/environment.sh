# Sourced by the scripts beside it: makes .venv on first use, builds td3 into it, and activates it.
# PYTHON chooses the interpreter. The caller has changed to the repository's root.

torch_version=2.13.0
export ORT_DISABLE_TELEMETRY=1

fail() {
  echo "error: $*" >&2
  exit 2
}

find_python() {
  for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  fail "td3 needs Python 3.11 or later. Install it, or name it in PYTHON"
}

pip_install() {
  python -m pip install --quiet --disable-pip-version-check "$@" >&2
}

# On Linux the default build of torch brings several GB of CUDA libraries.
install_torch() {
  if [ "$(uname -s)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then
    pip_install "torch==$torch_version"
  elif ! pip_install "torch==$torch_version+cpu" 2>/dev/null; then
    pip_install "torch==$torch_version+cpu" --index-url https://download.pytorch.org/whl/cpu
  fi
}

# Prints the requirements of the named dependency groups. "td3" stands for its own.
requirements() {
  python - "$@" <<'PYTHON'
import sys, tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)
groups = project["dependency-groups"] | {"td3": project["project"]["dependencies"]}
print(*(line for name in sys.argv[1:] for line in groups[name]), sep="\n")
PYTHON
}

# Installs td3's dependencies and the named dependency groups, unless they are as they were.
install_requirements() {
  local wanted=".venv/requirements-$(IFS=-; echo "$*").txt"
  requirements td3 "$@" >"$wanted.new"
  echo "torch==$torch_version" >>"$wanted.new"
  if ! cmp -s "$wanted" "$wanted.new"; then
    echo "Installing dependencies into .venv" >&2
    install_torch
    pip_install -r "$wanted.new"
  fi
  mv "$wanted.new" "$wanted"
}

# set_up_environment WERROR [GROUP]...
set_up_environment() {
  local werror=$1 python
  shift
  command -v "${CXX:-c++}" >/dev/null || fail "td3 needs a C++17 compiler: install g++ or clang++"
  if [ ! -x .venv/bin/pip ]; then
    python=$(find_python)
    "$python" -m venv .venv || fail "could not make .venv. On Debian, install python3-venv"
  fi
  source .venv/bin/activate
  install_requirements build "$@"
  echo "Building td3" >&2
  pip_install --no-build-isolation --no-deps --editable . \
    --config-settings build-dir=build/python --config-settings "cmake.define.TD3_WERROR=$werror"
}

# Builds the manual into build/site. A warning, such as one for a broken link, fails it.
build_site() {
  install_requirements docs
  PYTHONPATH=scripts python -m manual
  echo "Built the manual: $PWD/build/site/index.html" >&2
}

# find_header HEADER PACKAGE prints the folder to include: the system's, or else that of Debian's
# package, unpacked into build/ without root.
find_header() {
  local folder apt=$PWD/build/apt
  for folder in /usr/include /usr/local/include /opt/homebrew/include "$apt/usr/include"; do
    if [ -f "$folder/$1" ]; then
      echo "$folder"
      return
    fi
  done
  command -v apt-get >/dev/null || fail "this needs $1. Install your system's package for it"
  mkdir -p "$apt/lists/partial" "$apt/cache"
  local options=(-qq -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt/cache")
  (cd "$apt" && apt-get "${options[@]}" update && apt-get "${options[@]}" download "$2" &&
    dpkg --extract "$2"_*.deb .) >&2 || fail "could not fetch $1. Install $2"
  echo "$apt/usr/include"
}

# Builds cpp/bench into build/bench. ONNX Runtime's wheel lacks its headers, so they come from the
# conda environment in TD3_CONDA, which micromamba makes if there is none.
build_contestants() {
  local conda=${TD3_CONDA:-$PWD/build/conda} eigen
  eigen=$(find_header eigen3/Eigen/Core libeigen3-dev)
  if [ ! -d "$conda/include/onnxruntime" ]; then
    [ -z "${TD3_CONDA:-}" ] && command -v micromamba >/dev/null ||
      fail "this needs ONNX Runtime's headers. Name a conda environment with onnxruntime-cpp in TD3_CONDA"
    micromamba create --quiet --yes --prefix "$conda" --channel conda-forge onnxruntime-cpp >&2
  fi
  cmake -S cpp/bench -B build/bench -G Ninja --log-level=WARNING -Dtd3_DIR="$(td3 --cmake-dir)" \
    -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" -DCMAKE_INCLUDE_PATH="$eigen;$conda/include" >&2
  cmake --build build/bench -- --quiet >&2
}

# The runtimes that `scripts/bench latency` races, in build/runtimes. Without its dependencies,
# OpenVINO has no telemetry. onnx2tf pins its own, and needs a newer Python, so it gets its own.
install_runtimes() {
  export TD3_CONVERTERS=$PWD/build/converters
  [ ! -f build/runtimes/complete ] || return 0
  command -v micromamba >/dev/null || fail "this needs micromamba, for LiteRT's converter"
  echo "Installing the peers into build/runtimes" >&2
  micromamba create --quiet --yes --prefix "$TD3_CONVERTERS" --channel conda-forge python=3.12 pip >&2
  PATH=$TD3_CONVERTERS/bin:$PATH pip_install "onnx2tf>=2.6"
  pip_install --no-deps --upgrade --target build/runtimes ai-edge-litert ncnn openvino pnnx
  touch build/runtimes/complete
}

# The training benchmarks' peers, in an environment of their own.
install_peers() {
  [ ! -f build/peers/complete ] || return 0
  echo "Installing the peers into build/peers" >&2
  python -m venv build/peers
  (
    source build/peers/bin/activate
    install_torch
    pip_install rsl-rl-lib stable-baselines3 sbx-rl "rltools[mkl]" "gymnasium[mujoco]"
  )
  touch build/peers/complete
}

# Libraries whose dependencies conflict with td3's, in an environment that sees .venv for torch.
install_libraries() {
  local folder=$PWD/build/libraries wanted
  local site='import site; print(site.getsitepackages()[0])'
  wanted=$(requirements libraries)
  if [ "$wanted" != "$(cat "$folder/requirements.txt" 2>/dev/null)" ]; then
    python -m venv --clear "$folder"
    python -c "$site" >"$("$folder/bin/python" -c "$site")/shared.pth"
    PATH=$folder/bin:$PATH pip_install --no-warn-conflicts -r <(echo "$wanted")
    echo "$wanted" >"$folder/requirements.txt"
  fi
}

# gymnasium-robotics, with the last MuJoCo on which its Fetch runs.
install_fetch() {
  [ -d build/fetch/gymnasium_robotics ] ||
    pip_install --no-deps --target build/fetch mujoco==3.3.7 gymnasium-robotics pettingzoo
}
