# The common tasks. CMake does the building.
BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=

.PHONY: all setup configure demo test install clean

all: configure
	cmake --build "$(BUILD)" --parallel $(JOBS) --target kjit kjit_cli

setup:
	@scripts/setup "$(BUILD)"

configure: setup
	cmake -S . -B "$(BUILD)" $(CMAKE_FLAGS)

demo: all
	@scripts/demo "$(BUILD)"

test: setup
	python=$$(scripts/setup-python "$(BUILD)") && cmake -S . -B "$(BUILD)" $(CMAKE_FLAGS) \
	  -DKJIT_BUILD_PYTHON=$$([ -n "$$python" ] && echo ON || echo OFF) -DPython_EXECUTABLE="$$python"
	cmake --build "$(BUILD)" --parallel $(JOBS)
	ctest --test-dir "$(BUILD)" --parallel $(JOBS) --output-on-failure

install: all
	cmake --install "$(BUILD)" $(if $(PREFIX),--prefix "$(PREFIX)")

clean:
	rm -rf "$(BUILD)"
