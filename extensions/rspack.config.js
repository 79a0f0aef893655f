// The default ids hash a module's absolute path, so the bundle would depend on where it was built.
module.exports = { optimization: { moduleIds: 'natural', chunkIds: 'natural' } };
