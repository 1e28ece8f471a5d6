# The common tasks. CMake does the building.
BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=

.PHONY: all setup configure demo test clean

all: configure
	cmake --build "$(BUILD)" --parallel $(JOBS) --target kjit kjit_cli

setup:
	@scripts/setup "$(BUILD)"

configure: setup
	cmake -S . -B "$(BUILD)" $(CMAKE_FLAGS)

demo: all
	@scripts/demo "$(BUILD)"

test: configure
	cmake --build "$(BUILD)" --parallel $(JOBS)
	ctest --test-dir "$(BUILD)" --parallel $(JOBS) --output-on-failure

clean:
	rm -rf "$(BUILD)"
