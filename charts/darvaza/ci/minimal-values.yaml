# The least that this chart installs with.
{}
