// Compilers, memory, ops and programs.

#include "c/boundary.hpp"
#include "core/dlpack.hpp"
#include "registry/any_spec.hpp"
#include "registry/config_values.hpp"
#include "registry/named_arguments.hpp"
#include "runtime/kernel_state.hpp"

using namespace kjit;
using namespace kjit::c;

struct kjit_buffer {
  Buffer<std::byte> buffer;
};

struct kjit_op {
  Place place;
  registry::SharedOp op;
  std::string spec = op->spec().dump();
};

struct kjit_module {
  Place place;
  Module module;
};

struct kjit_kernel {
  Place place;
  Kernel kernel;
};

namespace {

NamedArgument argument_from(const kjit_argument& given) {
  const std::string_view name = need_text(given.name, "an argument's name");
  return blaming(name, [&]() -> NamedArgument {
    if (given.kind == KJIT_INTEGER) return {name, given.integer};
    if (given.kind == KJIT_NUMBER) return {name, given.number};
    if (given.kind != KJIT_TENSOR) fail("there is no kind {}", given.kind);
    return {name, view_of(need(given.tensor, "its tensor"))};
  });
}

registry::NamedArguments arguments_for(const kjit_op* op, const kjit_argument* arguments, std::size_t count) {
  registry::NamedArguments all{*need(op, "op").op};
  for_each_struct(arguments, count, "arguments",
                  [&](const kjit_argument& one) { all.add(argument_from(one)); });
  return all;
}

template <class Text = std::string>
std::vector<Text> list_from(const char* const* texts) {
  std::vector<Text> list;
  while (texts != nullptr && *texts != nullptr) list.emplace_back(*texts++);
  return list;
}

Program program_from(const kjit_program& given) {
  Program program{.source = std::string{need_text(given.source, "source")},
                  .include_dirs = list_from<fs::path>(given.include_dirs),
                  .options = list_from(given.options),
                  .kernels = list_from(given.kernels)};
  if (given.name != nullptr) program.name = given.name;
  const std::vector<std::string> headers = list_from(given.headers);
  if (headers.size() % 2 != 0) fail("headers: the last name has no text");
  for (std::size_t i = 0; i < headers.size(); i += 2) program.headers[headers[i]] = headers[i + 1];
  blaming("config_json", [&] {
    const Json values = Json::parse(given.config_json != nullptr ? given.config_json : "{}");
    for (const auto& [name, value] : values.object()) registry::set_value(program.config, name, value);
  });
  return program;
}

LaunchConfig config_from(const kjit_launch& given) {
  const auto extents = [](const std::uint32_t* axes) {
    return Dim3{std::max(axes[0], 1U), std::max(axes[1], 1U), std::max(axes[2], 1U)};
  };
  LaunchConfig config{extents(given.grid),    extents(given.block),   given.shared_bytes,
                      extents(given.cluster), given.cooperative != 0, given.dependent != 0};
  config.grid.x = given.grid[0];
  return config;
}

}  // namespace

kjit_status kjit_compiler_create(const kjit_compiler_options* options, kjit_compiler** compiler) {
  return create(compiler, "compiler", [&]() -> kjit_compiler {
    const kjit_compiler_options given = read_struct(options, "options");
    CompilerOptions how;
    if (given.cache_dir != nullptr) how.cache_dir = given.cache_dir;
    if (given.bundle != nullptr) how.bundles = {fs::path{given.bundle}};
    if (given.no_compile != 0) how.no_compile = true;
    if (given.arch != nullptr) return {{}, Compiler{parse_arch(given.arch), how}};
    const Context context{given.device};
    return {{context}, Compiler{context, how}};
  });
}

kjit_status kjit_buffer_create(const kjit_compiler* compiler, kjit_stream stream, size_t bytes,
                               kjit_buffer** buffer, void** data) {
  return create(buffer, "buffer", [&] {
    void*& address = need(data, "data");
    const Stream queue = need(compiler, "compiler").place.borrow(stream);
    kjit_buffer own{compiler->place.context->pool().allocate<std::byte>(queue, {bytes})};
    address = own.buffer.data();
    return own;
  });
}

kjit_status kjit_copy(const kjit_compiler* compiler, kjit_stream stream, void* to, const void* from,
                      size_t bytes) {
  return guarded([&] {
    need_array(static_cast<std::byte*>(to), bytes, "to");
    need_array(static_cast<const std::byte*>(from), bytes, "from");
    need(compiler, "compiler").place.borrow(stream).copy(to, from, bytes);
  });
}

kjit_status kjit_synchronize(const kjit_compiler* compiler, kjit_stream stream) {
  return guarded([&] { need(compiler, "compiler").place.borrow(stream).synchronize(); });
}

kjit_status kjit_list_ops(const char** json) {
  return guarded([&] {
    static const auto* const text = new std::string{registry::describe_ops().dump()};
    need(json, "json") = text->c_str();
  });
}

kjit_status kjit_op_compile(const kjit_compiler* compiler, const char* spec_json, kjit_op** op) {
  return create(op, "op", [&]() -> kjit_op {
    const registry::AnySpec spec{Json::parse(need_text(spec_json, "spec_json"))};
    return {need(compiler, "compiler").place, spec.compile(compiler->compiler)};
  });
}

kjit_status kjit_op_spec(const kjit_op* op, const char** json) {
  return guarded([&] { need(json, "json") = need(op, "op").spec.c_str(); });
}

kjit_status kjit_op_execute(const kjit_op* op, kjit_stream stream, const kjit_argument* arguments,
                            size_t count) {
  return guarded([&] {
    const registry::NamedArguments all = arguments_for(op, arguments, count);
    op->op->execute(op->place.borrow(stream), all.in_order());
  });
}

kjit_status kjit_op_workspace_bytes(const kjit_op* op, const kjit_argument* arguments, size_t count,
                                    size_t* bytes) {
  return guarded([&] {
    size_t& result = need(bytes, "bytes");
    const registry::NamedArguments all = arguments_for(op, arguments, count);
    result = op->op->workspace_bytes(all.in_order());
  });
}

kjit_status kjit_module_compile(const kjit_compiler* compiler, const kjit_program* program,
                                kjit_module** module) {
  return create(module, "module", [&]() -> kjit_module {
    return {need(compiler, "compiler").place,
            compiler->compiler.compile(program_from(read_struct(program, "program")))};
  });
}

kjit_status kjit_module_ptx(const kjit_module* module, const char** ptx) {
  return guarded([&] { need(ptx, "ptx") = need(module, "module").module.binary().ptx().c_str(); });
}

kjit_status kjit_kernel_load(const kjit_module* module, const char* name, kjit_kernel** kernel) {
  return create(kernel, "kernel", [&]() -> kjit_kernel {
    return {need(module, "module").place, module->module.kernel(need_text(name, "name"))};
  });
}

kjit_status kjit_kernel_launch(const kjit_kernel* kernel, kjit_stream stream, const kjit_launch* launch,
                               const void* const* arguments, const size_t* sizes, size_t count) {
  return guarded([&] {
    const detail::KernelState& state = state_of(need(kernel, "kernel").kernel);
    state.require_count(count);
    need_array(sizes, count, "sizes");
    std::array<detail::KernelArgument, detail::max_arguments> list;
    for (std::size_t i = 0; const void* value : need_array(arguments, count, "arguments")) {
      list[i] = {&need(static_cast<const char*>(value), "an argument"), sizes[i],
                 detail::KernelArgument::Kind::other};
      ++i;
    }
    state.launch(kernel->place.borrow(stream), config_from(read_struct(launch, "launch")),
                 {list.data(), count});
  });
}

void kjit_compiler_destroy(kjit_compiler* compiler) { delete compiler; }
void kjit_buffer_destroy(kjit_buffer* buffer) { delete buffer; }
void kjit_op_destroy(kjit_op* op) { delete op; }
void kjit_module_destroy(kjit_module* module) { delete module; }
void kjit_kernel_destroy(kjit_kernel* kernel) { delete kernel; }
