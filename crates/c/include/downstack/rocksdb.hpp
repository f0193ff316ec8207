// Pushdown reads for a rocksdb::DB, release 7.8 or later.
//
// libdownstack links no RocksDB. This header is compiled into the application, and so calls its own
// copy, whether that is shared or static.

#ifndef DOWNSTACK_ROCKSDB_HPP
#define DOWNSTACK_ROCKSDB_HPP

#include <downstack.h>
#include <downstack/source.h>
#include <rocksdb/db.h>
#include <rocksdb/metadata.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace downstack {

namespace detail {

namespace db = ROCKSDB_NAMESPACE;

struct Release {
    void operator()(char *text) const { std::free(text); }
    void operator()(downstack_options_t *options) const { downstack_options_destroy(options); }
    void operator()(downstack_reader_t *reader) const { downstack_reader_destroy(reader); }
    void operator()(downstack_family_t *family) const { downstack_family_destroy(family); }
};

template <typename T>
using Owned = std::unique_ptr<T, Release>;

// The callbacks of a downstack_source_v2_t.
struct Source {
    db::DB *database;
    db::ColumnFamilyHandle *handle;

    static void Add(downstack_results_t *results, const db::Status &status, db::Slice value) {
        if (status.ok() || status.IsNotFound()) {
            downstack_results_add_value(results, status.ok() ? value.data() : nullptr, value.size());
        } else if (status.IsIncomplete()) {
            downstack_results_add_incomplete(results);
        } else {
            downstack_results_add_error(results, status.ToString().c_str());
        }
    }

    static void Get(void *context, int cache_only, size_t count, const char *const *keys,
                    const size_t *key_lens, downstack_results_t *results) noexcept {
        const auto &self = *static_cast<const Source *>(context);
        db::ReadOptions reads;
        reads.read_tier = cache_only ? db::kBlockCacheTier : db::kReadAllTier;
        if (count == 1 || cache_only) {
            reads.snapshot = count > 1 ? self.database->GetSnapshot() : nullptr;
            // With no results, the keys are read again in the ordinary way.
            if (count > 1 && !reads.snapshot) return;
            for (size_t i = 0; i < count; i++) {
                db::PinnableSlice value;
                const db::Slice key(keys[i], key_lens[i]);
                const auto status = self.database->Get(reads, self.handle, key, &value);
                Add(results, status, value);
            }
            if (reads.snapshot) self.database->ReleaseSnapshot(reads.snapshot);
            return;
        }
        std::vector<db::Slice> slices;
        for (size_t i = 0; i < count; i++) slices.emplace_back(keys[i], key_lens[i]);
        const std::vector<db::ColumnFamilyHandle *> handles(count, self.handle);
        std::vector<std::string> values;
        const auto statuses = self.database->MultiGet(reads, handles, slices, &values);
        for (size_t i = 0; i < count; i++) Add(results, statuses[i], values[i]);
    }

    static int SuperVersion(void *context, uint64_t *version) noexcept {
        const auto &self = *static_cast<const Source *>(context);
        const auto &name = db::DB::Properties::kCurrentSuperVersionNumber;
        return self.database->GetIntProperty(self.handle, name, version) ? 0 : -1;
    }

    static int ListTables(void *context, downstack_tables_t *tables) noexcept {
        const auto &self = *static_cast<const Source *>(context);
        db::ColumnFamilyMetaData all;
        self.database->GetColumnFamilyMetaData(self.handle, &all);
        for (const auto &level : all.levels) {
            for (const auto &file : level.files) {
                downstack_tables_add(tables, file.relative_filename.c_str(),
                                     static_cast<uint32_t>(level.level), file.size,
                                     file.smallestkey.data(), file.smallestkey.size(),
                                     file.largestkey.data(), file.largestkey.size());
            }
        }
        return 0;
    }

    static void TryMerge(void *context, downstack_results_t *results) noexcept {
        const auto &self = *static_cast<const Source *>(context);
        db::WriteOptions refused;
        refused.sync = refused.disableWAL = true;
        Add(results, self.database->Merge(refused, self.handle, db::Slice(), db::Slice()), {});
    }

    // Family has seen that there is no merge operator, so no key has an operand.
    static void ListUnflushed(void *, downstack_results_t *) noexcept {}

    static void Destroy(void *context) noexcept { delete static_cast<Source *>(context); }
};

}  // namespace detail

// The connection and the cache that the column families of one database share.
class Reader {
  public:
    // `options` are those of downstack_options_set(). Fails only if one is wrong.
    static detail::db::Status Open(detail::db::DB *database,
                                   const std::map<std::string, std::string> &options,
                                   std::unique_ptr<Reader> *reader) {
        const detail::Owned<downstack_options_t> parsed(downstack_options_create());
        char *error = nullptr;
        for (const auto &[name, value] : options) {
            if (downstack_options_set(parsed.get(), name.c_str(), value.c_str(), &error) != 0) break;
        }
        auto *raw = error ? nullptr
                          : downstack_reader_open(database->GetName().c_str(), parsed.get(), &error);
        if (!raw) return detail::db::Status::InvalidArgument(detail::Owned<char>(error).get());
        reader->reset(new Reader(database, raw));
        return detail::db::Status::OK();
    }

    // Waits until the tables that there are now can be pushed down. Gets need no such wait.
    void Settle() const { downstack_reader_settle(raw_.get()); }

  private:
    friend class Family;
    Reader(detail::db::DB *database, downstack_reader_t *raw) : database_(database), raw_(raw) {}

    detail::db::DB *database_;
    detail::Owned<downstack_reader_t> raw_;
};

// One column family, which any number of threads may read. Destroy it before its handle and its
// database.
class Family {
  public:
    explicit Family(const Reader &reader, detail::db::ColumnFamilyHandle *handle = nullptr)
        : database_(reader.database_), handle_(handle ? handle : database_->DefaultColumnFamily()) {
        using detail::Source;
        if (database_->GetRootDB() != database_) {
            ruled_out_ = "the database is wrapped, as for TTL, transactions or BlobDB; "
                         "for optimistic transactions, give the reader GetBaseDB()";
        } else if (database_->GetOptions(handle_).merge_operator) {
            ruled_out_ = "it has a merge_operator";
        } else {
            const downstack_source_v2_t source = {
                {new Source{database_, handle_}, Source::Get, Source::SuperVersion,
                 Source::ListTables, Source::Destroy},
                Source::TryMerge,
                Source::ListUnflushed};
            const std::string &name = handle_->GetName();
            std::string identity;
            if (!database_->GetDbIdentity(identity).ok()) identity.clear();
            raw_.reset(downstack_family_create_v2(reader.raw_.get(), name.data(), name.size(),
                                                  identity.data(), identity.size(), &source));
            if (!raw_) ruled_out_ = "libdownstack failed internally";
        }
    }

    // As DB::Get. A read with a snapshot, a timestamp, a deadline or a tier goes straight there.
    detail::db::Status Get(const detail::db::ReadOptions &options, detail::db::Slice key,
                           std::string *value) const {
        if (IsOurs(options)) {
            char *error = nullptr;
            size_t len = 0;
            char *found = downstack_family_get(raw_.get(), key.data(), key.size(), &len, &error);
            const detail::Owned<char> failure(error);
            if (!failure) return Take(found, len, value);
        }
        // Also after an error, so that the caller has RocksDB's own Status.
        return database_->Get(options, handle_, key, value);
    }

    // As DB::MultiGet.
    std::vector<detail::db::Status> MultiGet(const detail::db::ReadOptions &options,
                                             const std::vector<detail::db::Slice> &keys,
                                             std::vector<std::string> *values) const {
        const size_t count = keys.size();
        if (IsOurs(options)) {
            std::vector<const char *> starts;
            std::vector<size_t> key_lens, lens(count);
            std::vector<char *> found(count), errors(count);
            for (const auto &key : keys) {
                starts.push_back(key.data());
                key_lens.push_back(key.size());
            }
            downstack_family_multi_get(raw_.get(), count, starts.data(), key_lens.data(),
                                       found.data(), lens.data(), errors.data());
            std::vector<detail::db::Status> statuses;
            bool has_failed = false;
            values->assign(count, {});
            for (size_t i = 0; i < count; i++) {
                has_failed |= detail::Owned<char>(errors[i]) != nullptr;
                statuses.push_back(Take(found[i], lens[i], &(*values)[i]));
            }
            if (!has_failed) return statuses;
        }
        const std::vector<detail::db::ColumnFamilyHandle *> handles(count, handle_);
        return database_->MultiGet(options, handles, keys, values);
    }

    // Why no get can now be pushed down, or nothing.
    std::string Obstacle() const {
        if (!raw_) return ruled_out_;
        const detail::Owned<char> why(downstack_family_obstacle(raw_.get()));
        return why ? why.get() : "";
    }

    // See downstack_family_counter(). Reads that go straight to RocksDB are not counted.
    std::map<std::string, uint64_t> Counters() const {
        std::map<std::string, uint64_t> counters;
        for (size_t i = 0; const char *name = downstack_counter_name(i); i++) {
            counters[name] = raw_ ? downstack_family_counter(raw_.get(), name) : 0;
        }
        return counters;
    }

  private:
    bool IsOurs(const detail::db::ReadOptions &options) const {
        return raw_ && !options.snapshot && !options.timestamp && !options.ignore_range_deletions &&
               options.read_tier == detail::db::kReadAllTier && options.deadline.count() == 0 &&
               options.io_timeout.count() == 0 && options.value_size_soft_limit == UINT64_MAX;
    }

    static detail::db::Status Take(char *found, size_t len, std::string *value) {
        const detail::Owned<char> owned(found);
        if (!found) return detail::db::Status::NotFound();
        value->assign(found, len);
        return detail::db::Status::OK();
    }

    detail::db::DB *database_;
    detail::db::ColumnFamilyHandle *handle_;
    std::string ruled_out_;
    detail::Owned<downstack_family_t> raw_;
};

}  // namespace downstack

#endif
