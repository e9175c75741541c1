name: Set up urnic
description: Puts urnic, a RoCEv2 NIC in user space, on PATH, so that a job can run RDMA programs.

inputs:
  tarball:
    description: >-
      The path or URL of a tarball from scripts/build-tarball. Without one, the action builds urnic
      from its own source and caches the result.
    default: ''
  sha256:
    description: The SHA-256 checksum that the tarball must have.
    default: ''
  allow-user-namespaces:
    description: >-
      If true, lifts AppArmor's restriction on user namespaces for the whole runner. Ubuntu 24.04
      has that restriction, and `urnic run --netns` fails under it.
    default: 'false'

runs:
  using: composite
  steps:
    - id: source
      if: inputs.tarball == ''
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/github-action" describe-cache'

    - id: cache
      if: inputs.tarball == ''
      uses: actions/cache/restore@v4
      with:
        key: ${{ steps.source.outputs.key }}
        path: ${{ steps.source.outputs.path }}

    - shell: bash
      env:
        INPUT_TARBALL: ${{ inputs.tarball }}
        INPUT_SHA256: ${{ inputs.sha256 }}
        INPUT_ALLOW_USER_NAMESPACES: ${{ inputs.allow-user-namespaces }}
      run: '"$GITHUB_ACTION_PATH/scripts/github-action" install'

    # Saved now, since a cache that waits for the end of the job is lost if the job's tests fail.
    - if: inputs.tarball == '' && steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        key: ${{ steps.source.outputs.key }}
        path: ${{ steps.source.outputs.path }}
