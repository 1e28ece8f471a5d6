#include "core/safetensors.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <charconv>

#include "core/fail.hpp"
#include "core/json.hpp"
#include "core/math.hpp"
#include "core/text.hpp"

namespace kjit {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view metadata_key = "__metadata__";
constexpr std::size_t length_bytes = sizeof(std::uint64_t);

/// In the order of DType.
constexpr std::array<std::string_view, 8> dtype_names{"BF16", "F16", "F32",     "I32",
                                                      "I64",  "U8",  "F8_E4M3", "I8"};

std::uint64_t element_bytes(std::string_view dtype) {
  if (dtype == "BOOL" || dtype == "U8" || dtype == "I8" || dtype.starts_with("F8_")) return 1;
  if (dtype == "BF16" || dtype == "F16" || dtype == "U16" || dtype == "I16") return 2;
  if (dtype == "F32" || dtype == "U32" || dtype == "I32") return 4;
  if (dtype == "F64" || dtype == "U64" || dtype == "I64") return 8;
  fail("its dtype, {}, is unknown", quote(dtype));
}

std::vector<std::int64_t> integers(const Json& json) {
  std::vector<std::int64_t> values;
  for (const Json& value : json.array()) values.push_back(value.integer());
  return values;
}

}  // namespace

std::optional<DType> dtype_named(std::string_view stored) {
  const auto* const found = std::ranges::find(dtype_names, stored);
  if (found == dtype_names.end()) return {};
  return static_cast<DType>(found - dtype_names.begin());
}

std::string stored_name_of(DType dtype) {
  return std::string{dtype_names.at(static_cast<std::size_t>(dtype))};
}

std::uint64_t StoredTensor::bytes() const {
  std::int64_t total = 0;
  if (__builtin_mul_overflow(shape.elements(), element_bytes(dtype), &total))
    fail("shape {} overflows 64 bits", to_string(shape));
  return static_cast<std::uint64_t>(total);
}

SafetensorsReader::SafetensorsReader(fs::path path)
    : path_{std::move(path)}, file_{::open(path_.c_str(), O_RDONLY | O_CLOEXEC)} {
  if (!file_) fail_on_file("read", path_);
  std::uint64_t length = 0;
  file_.read_at(path_, 0, std::as_writable_bytes(std::span{&length, 1}));
  if (length > Json::max_file_bytes) {
    refuse(fmt::format("it is not a safetensors file, or its header is past the limit of {}",
                       format_bytes(Json::max_file_bytes)));
  }
  std::string header(length, '\0');
  file_.read_at(path_, length_bytes, std::as_writable_bytes(std::span{header}));
  const auto size = static_cast<std::uint64_t>(::lseek(file_.get(), 0, SEEK_END));
  try {
    parse_header(header, length_bytes + length, size - length_bytes - length);
  } catch (const InvalidArgument& error) {
    refuse(error.what());
  }
}

void SafetensorsReader::parse_header(std::string_view header, std::uint64_t data_start,
                                     std::uint64_t data_bytes) {
  const auto add_entry = [&](const std::string& name, const Json& json) {
    StoredTensor tensor{name, json.at("dtype").string(), Dims{integers(json.at("shape"))}};
    const std::vector<std::int64_t> offsets = integers(json.at("data_offsets"));
    if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] ||
        static_cast<std::uint64_t>(offsets[1] - offsets[0]) != tensor.bytes()) {
      fail("its data_offsets do not span the {} bytes of {} {}", tensor.bytes(), quote(tensor.dtype),
           to_string(tensor.shape));
    }
    if (static_cast<std::uint64_t>(offsets[1]) > data_bytes) {
      fail("the file is truncated, or the offsets lie outside it: they end at {}, and the data at {}",
           offsets[1], data_bytes);
    }
    entries_.emplace(name, Entry{std::move(tensor), data_start + static_cast<std::uint64_t>(offsets[0])});
  };
  const Json json = Json::parse(header);
  for (const auto& member : json.object()) {
    if (member.first != metadata_key) {
      blaming("tensor " + quote(member.first), [&] { add_entry(member.first, member.second); });
    } else if (!member.second.is_null()) {
      for (const auto& [key, value] : member.second.object()) metadata_[key] = value.string();
    }
  }
}

void SafetensorsReader::refuse(std::string_view reason) const {
  fail<FileError>("{}: {}", quote(path_.native()), reason);
}

void SafetensorsReader::require_format(std::string_view format, int newest) const {
  if (const auto found = metadata_.find("format"); found == metadata_.end() || found->second != format) {
    refuse(fmt::format("its metadata does not give the format as {}", format));
  }
  if (const auto version = integer("version", 1, INT32_MAX); version > newest) {
    refuse(
        fmt::format("it has format version {}, and this kjit reads up to {}; update kjit", version, newest));
  }
}

const std::string& SafetensorsReader::text(std::string_view key) const {
  const auto found = metadata_.find(key);
  if (found == metadata_.end()) refuse(fmt::format("its metadata lacks {}", quote(key)));
  return found->second;
}

std::int64_t SafetensorsReader::integer(std::string_view key, std::int64_t least, std::int64_t most) const {
  const std::string& digits = text(key);
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc{} || end != digits.data() + digits.size() || value < least || value > most) {
    refuse(fmt::format("{}: expected digits for {} to {}, got {}", key, least, most, quote(digits)));
  }
  return value;
}

const SafetensorsReader::Entry& SafetensorsReader::entry(std::string_view name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) refuse(fmt::format("the tensor {} is missing", quote(name)));
  return found->second;
}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> all;
  all.reserve(entries_.size());
  for (const auto& entry : entries_) all.push_back(entry.first);
  return all;
}

void SafetensorsReader::require(const StoredTensor& expected) const {
  const StoredTensor& found = entry(expected.name).tensor;
  if (found.dtype == expected.dtype && found.shape == expected.shape) return;
  refuse(fmt::format("tensor {}: expected {} {}, got {} {}", quote(expected.name), expected.dtype,
                     to_string(expected.shape), quote(found.dtype), to_string(found.shape)));
}

void SafetensorsReader::read(std::string_view name, std::uint64_t offset, std::span<std::byte> bytes) const {
  file_.read_at(path_, entry(name).start + offset, bytes);
}

void write_safetensors(const fs::path& path, const Metadata& metadata,
                       const std::vector<StoredTensor>& tensors,
                       const std::function<void(const ByteSink&)>& write_data) {
  Json::Object members{{std::string{metadata_key}, Json::Object{metadata.begin(), metadata.end()}}};
  std::uint64_t end = 0;
  for (const StoredTensor& tensor : tensors) {
    const std::uint64_t start = std::exchange(end, end + tensor.bytes());
    members.emplace_back(tensor.name,
                         Json::Object{{"dtype", tensor.dtype},
                                      {"shape", Json::Array(tensor.shape.begin(), tensor.shape.end())},
                                      {"data_offsets", Json::Array{start, end}}});
  }
  std::string header = Json{std::move(members)}.dump();
  header.resize(round_up(header.size(), length_bytes), ' ');
  const std::uint64_t length = header.size();

  write_file_atomically(path, [&](const FileDescriptor& file) {
    const ByteSink sink = [&](std::span<const std::byte> bytes) {
      file.write_all(path, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    };
    sink(std::as_bytes(std::span{&length, 1}));
    file.write_all(path, header);
    write_data(sink);
    if (::fsync(file.get()) != 0 && errno != EINVAL) fail_on_file("write", path);  // a FIFO has no disk
  });
}

}  // namespace kjit
