# Writes OUTPUT, a C++ file that holds every file under ROOT as a string.
file(GLOB_RECURSE names RELATIVE "${ROOT}" "${ROOT}/*.cuh" "${ROOT}/*.h")
list(SORT names)

set(entries "")
foreach(name IN LISTS names)
  file(READ "${ROOT}/${name}" text)
  string(APPEND entries "    {\"kjit/${name}\", R\"kjit_source(${text})kjit_source\"sv},\n")
endforeach()

file(WRITE "${OUTPUT}" "// Generated from kernels_src.
#include \"jit/embedded.hpp\"

using namespace std::string_view_literals;  // clang gives up on counting so many characters

static constexpr kjit::jit::EmbeddedFile files[] = {
${entries}};

std::span<const kjit::jit::EmbeddedFile> kjit::jit::embedded_files() { return files; }
")
