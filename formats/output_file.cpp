#include "formats/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "formats/error.h"

namespace lfm {
namespace {

namespace fs = std::filesystem;

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

void lock(const Descriptor& descriptor, const fs::path& path) {
  if (flock(descriptor.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw Error(path, "another process is writing this output", "Wait for it, or choose another name");
  }
}

void sync_folder_of(const fs::path& path) {
  const Descriptor folder(open(folder_of(path).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) fsync(folder.get());
}

Error naming_error(const fs::path& path) {
  if (errno == EEXIST || errno == ENOTEMPTY) return {path, "the output already exists", "Add --force to replace it"};
  return system_error(path, "cannot give the output its name");
}

std::string path_of(const Descriptor& descriptor) { return "/proc/self/fd/" + std::to_string(descriptor.get()); }

}  // namespace

fs::path partial_path(const fs::path& path) {
  return path.parent_path() / ("." + path.filename().string() + ".partial");
}

OutputFile::OutputFile(fs::path path, Staging staging) : path_(std::move(path)) {
  if (staging == Staging::Anonymous)
    file_ = Descriptor(open(folder_of(path_).c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
  if (file_) return;
  file_ = Descriptor(open(partial_path(path_).c_str(), O_CREAT | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0666));
  if (!file_) throw system_error(path_, "cannot create the output");
  lock(file_, path_);
  named_ = true;
  if (staging != Staging::Resumed) resize(0);
}

OutputFile::~OutputFile() {
  if (named_ && !keep_) unlink(partial_path(path_).c_str());
}

void OutputFile::write(uint64_t offset, Bytes bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw system_error(path_, "cannot write the output");
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void OutputFile::resize(uint64_t size) const {
  if (ftruncate(file_.get(), static_cast<off_t>(size)) != 0) throw system_error(path_, "cannot write the output");
}

void OutputFile::set_permissions(fs::perms permissions) const {
  if (fchmod(file_.get(), static_cast<mode_t>(permissions)) != 0)
    throw system_error(path_, "cannot set the permissions");
}

void OutputFile::start_sync() const { sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE); }

void OutputFile::sync() const {
  if (fdatasync(file_.get()) != 0) throw system_error(path_, "cannot write the output");
}

SourcePtr OutputFile::contents() const { return open_local_file(path_of(file_), path_); }

void OutputFile::commit(bool replace) {
  sync();
  const fs::path partial = partial_path(path_);
  if (!named_) {
    // A link cannot replace a file, so a replacement goes by way of the hidden name.
    if (replace) unlink(partial.c_str());
    if (linkat(AT_FDCWD, path_of(file_).c_str(), AT_FDCWD, (replace ? partial : path_).c_str(), AT_SYMLINK_FOLLOW) !=
        0) {
      throw naming_error(path_);
    }
    named_ = replace;
  }
  if (named_) {
    const bool taken = !replace && fs::exists(fs::symlink_status(path_));
    errno = EEXIST;
    if (taken || std::rename(partial.c_str(), path_.c_str()) != 0) throw naming_error(path_);
    named_ = false;
  }
  sync_folder_of(path_);
}

OutputFolder::OutputFolder(fs::path path, bool resume) : path_(std::move(path)), staging_(partial_path(path_)) {
  if (mkdir(staging_.c_str(), 0777) != 0 && errno != EEXIST) throw system_error(path_, "cannot create the output");
  lock_ = Descriptor(open(staging_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!lock_) throw system_error(staging_, "cannot open the folder");
  lock(lock_, path_);
  for (const fs::directory_entry& entry : fs::directory_iterator(staging_)) {
    if (!resume || entry.path().extension() != ".partial") fs::remove_all(entry);
  }
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (!keep_) fs::remove_all(staging_, ignored);
}

void OutputFolder::commit(bool replace) {
  // Renaming takes the place of nothing or of an empty folder. After an exchange, the destructor deletes the old one.
  if (std::rename(staging_.c_str(), path_.c_str()) != 0 &&
      (!replace || renameat2(AT_FDCWD, staging_.c_str(), AT_FDCWD, path_.c_str(), RENAME_EXCHANGE) != 0)) {
    throw naming_error(path_);
  }
  keep_ = false;
  sync_folder_of(path_);
}

void write_whole_file(const fs::path& path, std::string_view content) {
  OutputFile file(path);
  file.write(0, content);
  file.commit(true);
}

}  // namespace lfm
