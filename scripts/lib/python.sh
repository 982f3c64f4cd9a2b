# shellcheck shell=bash disable=SC2154
# Virtual environments for the Python client's tests.

# One for each checkout, since the package is installed from its source.
python_store=${XDG_CACHE_HOME:-$HOME/.cache}/podherd/python/$(cd "$scripts/.." && pwd -P | cksum | cut -d' ' -f1)

# Enters clients/python, with the tools and the newest supported Airflow on the PATH.
use_python() {
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || cannot_run "it needs Python 3.11 or newer"
  export PATH=$python_store/venv/bin:$PATH UV_PYTHON_DOWNLOADS=never
  # Airflow is imported several times over, and most of an import without bytecode goes into compiling.
  unset PYTHONDONTWRITEBYTECODE

  cd "$scripts/../clients/python" || return
  if [[ ! -x $python_store/venv/bin/uv ]]; then
    python3 -m venv "$python_store/venv"
    pip install --quiet --constraint dev/requirements.txt uv
  fi
  install_client "$python_store/venv" dev/requirements.txt
}

# install_client VENV REQUIREMENTS [UV-ARGUMENT...]
install_client() {
  uv pip install --quiet --compile-bytecode --python "$1" --requirements "$2" --editable . "${@:3}"
}
