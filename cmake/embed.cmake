# Script: writes OUTPUT, a C++ file that holds the text of each of FILES, which lie under ROOT.

set(entries "")
foreach(name IN LISTS FILES)
  file(READ ${ROOT}/${name} text)
  string(APPEND entries "    {\"${name}\", R\"rapt_source(${text})rapt_source\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/runtime/compiler.hpp\"

namespace rapt::cuda {

std::span<const SourceFile> embedded_sources() {
  static constexpr SourceFile kFiles[] = {
${entries}  };
  return kFiles;
}

}  // namespace rapt::cuda
")
