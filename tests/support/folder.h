#pragma once

#include <string>

namespace moed::test {

// For one test's files, which go with it.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  std::string Path(const std::string& name) const { return path_ + "/" + name; }
  // Returns the file's path.
  std::string Write(const std::string& name, const std::string& bytes) const;

 private:
  std::string path_ = "/tmp/moed-XXXXXX";  // short, since a socket's path is limited
};

}  // namespace moed::test
