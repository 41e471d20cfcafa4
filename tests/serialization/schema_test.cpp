// Holds the field tables against schema.proto, through protoc, which is libprotobuf.
#include "serialization/schema.hpp"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <sstream>

#include "serialization/plan_schema.hpp"
#include "serialization/wire.hpp"
#include "tests/support/process.hpp"

namespace medusa::testing {
namespace {

// Gives every field of a record a random value, and writes the same in protobuf's text format, by name.
class filler {
 public:
  filler(unsigned seed, std::set<std::string>& fields) : random_(seed), fields_(fields) {}

  template <wire::message Record>
  void fill_members(Record& record) {
    std::istringstream names(wire_names(record));
    const auto next_name = [&] {
      std::string word;
      names >> word;
      fields_.insert(typeid(Record).name() + word);
      const std::string name = word.substr(2, word.find(',') - 2);
      return name == "stage_id" ? "scope" : name;  // the schema keeps the name that it was released with
    };
    wire_fields(record, [&](auto&... members) { (fill(next_name(), members), ...); });
  }

  std::string text;

 private:
  // Of any width, so that some are zero.
  std::uint64_t number() { return random_() % 8 == 0 ? 0 : random_() >> random_() % 64; }

  void add_bytes(const std::string& name, std::string_view bytes) {
    text += name + ": \"";
    for (const char each : bytes) text += fmt::format("\\{:03o}", static_cast<unsigned char>(each));
    text += "\"\n";
  }

  template <std::integral Number>
  void fill(const std::string& name, Number& value) {
    value = static_cast<Number>(std::is_signed_v<Number> && random_() % 2 == 0 ? ~number() : number());
    text += fmt::format("{}: {}\n", name, value);
  }

  template <typename Enum>
    requires std::is_enum_v<Enum>
  void fill(const std::string& name, Enum& value) {
    value = static_cast<Enum>(random_() % (static_cast<unsigned>(wire_last(value)) + 1));
    text += fmt::format("{}: {}\n", name, static_cast<unsigned>(value));
  }

  void fill(const std::string& name, std::string& value) {
    for (std::uint64_t left = random_() % 6; left > 0; --left) value += static_cast<char>(random_());
    add_bytes(name, value);
  }

  void fill(const std::string& name, digest& value) {
    value = {random_(), random_()};
    add_bytes(name, {reinterpret_cast<const char*>(&value), sizeof value});
  }

  template <wire::message Record>
  void fill(const std::string& name, Record& record) {
    // An empty message and an absent one mean the same, and Medusa writes the shorter.
    const std::size_t start = text.size();
    add_message(name, record);
    if (wire::encode(record).empty()) text.resize(start);
  }

  template <wire::message Record>
  void add_message(const std::string& name, Record& record) {
    text += name + " {\n";
    fill_members(record);
    text += "}\n";
  }

  template <typename Element>
  void fill(const std::string& name, std::vector<Element>& elements) {
    elements.resize(random_() % 4);
    for (Element& element : elements) {
      if constexpr (wire::message<Element>) {
        add_message(name, element);
      } else {
        fill(name, element);
      }
    }
  }

  std::mt19937_64 random_;
  std::set<std::string>& fields_;
};

// `job` is "encode" or "decode".
std::string protoc(const std::string& job, const std::string& type, const std::string& input) {
  const temporary_folder folder;
  write_file(folder / "input", input);
  const outcome result =
      run({"sh", "-c", R"(exec "$0" "$1" --proto_path="$2" schema.proto <"$3")", MEDUSA_PROTOC,
           "--" + job + "=medusa." + type, built("share/medusa"), folder / "input"});
  EXPECT_EQ(result.status, 0) << result;
  return result.out;
}

template <typename Record>
void check_conformance(const std::string& type, std::set<std::string>& fields) {
  for (unsigned seed = 1; seed <= 6; ++seed) {
    SCOPED_TRACE(fmt::format("{}, seed {}", type, seed));
    Record record;
    filler random(seed, fields);
    random.fill_members(record);
    const std::string ours = wire::encode(record);
    const std::string theirs = protoc("encode", type, random.text);
    EXPECT_EQ(ours, theirs);
    EXPECT_EQ(wire::encode(wire::decode<Record>(theirs, type)), ours);
    EXPECT_EQ(protoc("encode", type, protoc("decode", type, ours)), ours);
  }
}

std::size_t fields_in_schema() {
  std::istringstream schema(read_file(built("share/medusa/schema.proto")));
  std::size_t count = 0;
  for (std::string line; std::getline(schema, line);) {
    const bool is_enum_value = line.find(' ', 2) == line.find(" = ");
    count += line.starts_with("  ") && !is_enum_value ? 1 : 0;
  }
  return count;
}

TEST(schema, libprotobuf_reads_and_writes_the_same_bytes_for_every_field) {
  std::set<std::string> fields;
  check_conformance<inputs_record>("InputsRecord", fields);
  check_conformance<index_record>("IndexRecord", fields);
  check_conformance<layout_record>("LayoutRecord", fields);
  check_conformance<stage_record>("StageRecord", fields);
  check_conformance<config_record>("ConfigRecord", fields);
  check_conformance<names_record>("NamesRecord", fields);
  check_conformance<shape_record>("ShapeRecord", fields);
  check_conformance<body_record>("BodyRecord", fields);
  check_conformance<plan_record>("PlanRecord", fields);
  check_conformance<origin_record>("OriginRecord", fields);
  EXPECT_EQ(fields.size(), fields_in_schema());
}

TEST(schema, enums_have_the_same_numbers) {
  EXPECT_EQ(protoc("encode", "SizeClass", "kind: IMPORTED"),
            wire::encode(size_class{.kind = memory_kind::imported}));
  EXPECT_EQ(protoc("encode", "ModuleRecord", "call: LIBRARY_DATA"),
            wire::encode(module_record{.call = load_call::library_data}));
  EXPECT_EQ(protoc("encode", "CollectiveCall", "operation: RECEIVE"),
            wire::encode(collective_call{.operation = collective::receive}));
}

}  // namespace
}  // namespace medusa::testing
