// Lets a struct name its fields, so that Python's records fill it by name.
#pragma once

// Goes last in a struct. `visit` gets the names as one string, and then the fields.
#define QCOMPILE_FIELDS(Struct, ...)            \
  static constexpr const char* kKind = #Struct; \
  template <class Visit>                        \
  void fields(Visit visit) {                    \
    visit(#__VA_ARGS__, __VA_ARGS__);           \
  }

// An enumeration, and `names_of`, which gives its members' names as one string.
#define QCOMPILE_ENUM(Enum, ...)   \
  enum class Enum { __VA_ARGS__ }; \
  constexpr const char* names_of(Enum) { return #__VA_ARGS__; }
